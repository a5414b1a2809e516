//! Lets several engines share one device: its memory through a [`Budget`], and its time through [`Turns`].
//!
//! An engine takes part as a [`Tenant`]. Between steps it says what its streams need, and keeps within what it is
//! granted. The grants and the models' fixed bytes never add up to more than the budget.

mod budget;
mod demand;
mod shares;
mod tenant;
mod turns;

pub use budget::{Account, Budget, Statement};
pub(crate) use tenant::Tenant;
pub use tenant::{Tenancy, Tiers};
pub use turns::{Place, Turns};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// One engine's panic must not stop the others. No update under these locks can be left half done.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
