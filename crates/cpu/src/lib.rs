//! Internal to Dalsegno: the CPU back end.
