//! Internal to Dalsegno: the HTTP server.
