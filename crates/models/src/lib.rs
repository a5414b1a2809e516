//! Internal to Dalsegno: the model families, each a config and tensors in and a Plan out.
