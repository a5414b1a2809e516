//! Dalsegno.
