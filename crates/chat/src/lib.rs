//! Internal to Dalsegno: conversations, templates and the tokenizer.
