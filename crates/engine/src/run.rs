//! The engine's thread: take in commands, keep the executor busy, hand out events.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, TryRecvError};

use flowrig_scheduler::{Event, Executor, ExecutorError, Load, RequestId, Scheduler};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use crate::Command;

struct Reader {
    index: usize,
    events: UnboundedSender<(usize, Event)>,
}

pub(crate) struct Loop {
    // First, so that the engine counts as stopped before any reader learns of it.
    load: watch::Sender<Load>,
    scheduler: Scheduler,
    commands: Receiver<Command>,
    readers: HashMap<RequestId, Reader>,
}

impl Loop {
    pub fn new(scheduler: Scheduler, commands: Receiver<Command>, load: watch::Sender<Load>) -> Self {
        Self { load, scheduler, commands, readers: HashMap::new() }
    }

    pub fn run(mut self, mut executor: impl Executor) -> Result<(), ExecutorError> {
        let (mut in_flight, max_in_flight) = (0, executor.capacity().steps_in_flight);
        loop {
            let is_idle = in_flight == 0 && self.readers.is_empty();
            let command = if is_idle { self.commands.recv().map_err(Into::into) } else { self.commands.try_recv() };
            match command {
                Ok(command) => self.obey(command)?,
                Err(TryRecvError::Disconnected) => return Ok(()),
                Err(TryRecvError::Empty) => {
                    while in_flight < max_in_flight
                        && let Some(step) = self.scheduler.schedule()
                    {
                        executor.submit(step)?;
                        in_flight += 1;
                    }
                    self.scheduler.apply(executor.wait()?);
                    in_flight -= 1;
                }
            }
            self.publish();
        }
    }

    fn obey(&mut self, command: Command) -> Result<(), ExecutorError> {
        match command {
            Command::Add { first_id, requests, events } => {
                for (index, request) in requests.into_iter().enumerate() {
                    let id = RequestId(first_id + index as u64);
                    self.readers.insert(id, Reader { index, events: events.clone() });
                    // `submit` has checked the same limits.
                    self.scheduler.add(id, request)?;
                }
            }
            Command::Cancel(id) => self.scheduler.cancel(id),
        }
        Ok(())
    }

    fn publish(&mut self) {
        self.load.send_replace(self.scheduler.load());
        for (id, event) in self.scheduler.take_events() {
            let (reader, is_last) = (&self.readers[&id], event.finish().is_some());
            // A reader that has left has sent its cancellation.
            reader.events.send((reader.index, event)).ok();
            if is_last {
                self.readers.remove(&id);
            }
        }
    }
}
