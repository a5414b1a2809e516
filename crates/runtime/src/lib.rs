//! Internal to Dalsegno: a loaded model. Conversations and raw prompts go in, and reply events come out.

mod device;
mod home;

pub use device::{Device, DeviceError, DeviceOptions, backend};
pub use home::Home;
