//! Internal to Dalsegno: model downloads and the standard hub cache.
