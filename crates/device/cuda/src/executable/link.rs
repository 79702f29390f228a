//! An executable as one rank of several, whose exchanges are in [`crate::exchanges`].

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::{Hosts, Link};
use flowrig_program::Exchange;

use super::CudaExecutable;
use crate::exchanges::{Exchanges, Mixer};

const IS_OPEN: &str = "the link is open";

impl Link for CudaExecutable {
    fn open(&mut self, hosts: Arc<dyn Hosts>) -> io::Result<bool> {
        let Some(resources) = self.exchange_resources.take() else { return Ok(false) };
        self.exchanges = Exchanges::open(&mut self.stream, &self.model.program, resources, hosts)?;
        Ok(self.exchanges.is_some())
    }

    fn min_overlapped_rows(&self) -> usize {
        self.exchanges.as_ref().expect(IS_OPEN).large_step_rows
    }

    fn exchange(&mut self, exchange: &Exchange, rows: Range<usize>) -> io::Result<()> {
        let mixer = &mut Mixer { products: &mut self.products, router: &self.router };
        self.exchanges.as_mut().expect(IS_OPEN).run(&mut self.stream, &self.model, mixer, exchange, rows)
    }

    fn launch(&mut self) -> io::Result<()> {
        self.stream.flush().map(drop)
    }

    fn poll(&mut self) -> io::Result<()> {
        self.exchanges.as_ref().map_or(Ok(()), |exchanges| exchanges.poll(&mut self.stream))
    }
}

impl Drop for CudaExecutable {
    fn drop(&mut self) {
        self.exchanges.iter().for_each(|exchanges| exchanges.close(&mut self.stream));
    }
}
