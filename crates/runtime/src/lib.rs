//! Internal to Dalsegno: a loaded model: conversations in, reply events out.
