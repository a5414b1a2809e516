//! Internal to Dalsegno: the CUDA back end.
