//! Numbers that are lent out and come back by themselves.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Default)]
pub(super) struct Pool(Mutex<Numbers>);

#[derive(Default)]
struct Numbers {
    made: usize,
    returned: Vec<usize>,
}

/// The use of one number until this is dropped.
pub(super) struct Lease {
    pub number: usize,
    pool: Arc<Pool>,
}

impl Pool {
    /// Reuses a number if it can, so that the memory behind the numbers grows only with the most ever in use.
    pub fn lease(self: &Arc<Self>) -> Arc<Lease> {
        let mut numbers = self.numbers();
        let number = numbers.returned.pop().unwrap_or(numbers.made);
        numbers.made = numbers.made.max(number + 1);
        Arc::new(Lease { number, pool: self.clone() })
    }

    pub fn leased(&self) -> usize {
        let numbers = self.numbers();
        numbers.made - numbers.returned.len()
    }

    fn numbers(&self) -> MutexGuard<'_, Numbers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.numbers().returned.push(self.number);
    }
}
