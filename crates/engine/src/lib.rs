//! Internal to Dalsegno: the scheduler: tokens in, tokens out.
