//! Plans checkpoints and runs them on the CPU. `tools/family_fixtures.py` makes the fixtures and their references.

mod configs;
mod experts;
mod prediction;
mod references;
mod support;
mod synthetic;
