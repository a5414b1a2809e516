//! Plans checkpoints and runs them on the CPU. `tools/family_fixtures.py` makes the fixtures and their references.

mod adapters;
mod configs;
mod experts;
mod kv;
mod latent;
mod prediction;
mod references;
mod support;
mod synthetic;
