//! Tells a handover from a client that has left, for the log.
//!
//! In both cases a router closes the connection. So each relayed reply comes with a *receipt*, a random number, which
//! the router sends back first if it has moved the reply.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Holds whether each relayed reply in progress was handed over, by the number of its receipt.
#[derive(Clone, Default)]
pub(crate) struct Receipts(Arc<Mutex<HashMap<u128, bool>>>);

/// A receipt can be sent back until this is dropped.
pub(crate) struct Receipt {
    pub number: u128,
    receipts: Receipts,
}

impl Receipts {
    fn open(&self) -> MutexGuard<'_, HashMap<u128, bool>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn issue(&self) -> Receipt {
        let number = rand::random();
        self.open().insert(number, false);
        Receipt { number, receipts: self.clone() }
    }

    /// Notes that a reply was handed over. An unknown number is no error, since the reply may just have ended.
    pub fn redeem(&self, number: u128) {
        self.open().entry(number).and_modify(|is_redeemed| *is_redeemed = true);
    }
}

impl Receipt {
    pub fn is_redeemed(&self) -> bool {
        self.receipts.open().get(&self.number) == Some(&true)
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.receipts.open().remove(&self.number);
    }
}
