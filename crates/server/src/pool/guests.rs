//! Memory for what is no model: jobs, adapters, and work that outgrows the margin.

use dalsegno_runtime::{Bytes, Memory};

use super::Pool;
use super::keeper::{Guest, Subject, number};
use super::lease::Claim;
use crate::error::ApiError;
use crate::support::blocking;

impl Pool {
    /// Waits until `bytes` are free for a child process, or all that the pinned models leave if that is less.
    pub async fn reserve(&self, bytes: Bytes) -> Result<Claim, ApiError> {
        let most = self.keeper.read(|books| books.table.room - books.table.pinned_beside(number()));
        self.claim(bytes.min(most), Guest::Job).await
    }

    /// Does work that takes `bytes` off the async threads, once there is room. The caller must hold no lease.
    pub async fn work<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let workspace = self.guard().workspace.clone();
        let loan = workspace.loan_for(bytes);
        let claim = if loan > 0 { Some(self.claim(Memory::Host.bytes(loan), Guest::Loan).await?) } else { None };
        blocking(move || {
            let _claim = claim;
            let _place = workspace.enter(bytes, loan)?;
            Ok(work())
        })
        .await?
    }

    /// Refuses at once what [`Pool::work`] would.
    pub fn foresee(&self, bytes: usize) -> Result<(), ApiError> {
        let loan = Memory::Host.bytes(self.guard().workspace.loan_for(bytes));
        self.keeper.read(|books| self.keeper.check_guest(books, loan, Guest::Loan))
    }

    pub(super) async fn claim(&self, bytes: Bytes, guest: Guest) -> Result<Claim, ApiError> {
        self.keeper.queue(Subject::Guest(number(), bytes, guest)).granted().await
    }
}
