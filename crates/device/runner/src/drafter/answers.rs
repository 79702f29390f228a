//! The drafter's submissions, whose answers the host takes only when it needs them, or once they cost no wait.

use std::io;
use std::sync::Once;

use flowrig_device::{Answer, Executable, Submission};

static FAILURE_WARNING: Once = Once::new();

#[derive(Default)]
pub(crate) struct DraftAnswers {
    /// The id of the first answer that has been recorded but not submitted.
    open: Option<u32>,
    /// Each submission has the id of its first answer.
    submitted: Vec<(u32, Submission)>,
    arrived: Vec<(u32, Vec<Answer>)>,
}

impl DraftAnswers {
    /// Returns the id of the next answer. This must be called before anything is recorded.
    pub(super) fn open(&mut self, executable: &dyn Executable) -> u32 {
        self.open.get_or_insert(executable.next_answer_id());
        executable.next_answer_id()
    }

    /// Returns the number of answers that have been recorded but not submitted.
    pub(super) fn recorded(&self, executable: &dyn Executable) -> usize {
        self.open.map_or(0, |first| (executable.next_answer_id() - first) as usize)
    }

    /// Submits what has been recorded, if anything.
    pub fn submit(&mut self, executable: &mut dyn Executable) -> io::Result<()> {
        if let Some(first) = self.open.take() {
            self.submitted.push((first, executable.submit()?));
        }
        Ok(())
    }

    /// Waits for all that has been recorded.
    pub fn wait(&mut self, executable: &mut dyn Executable) -> io::Result<()> {
        self.submit(executable)?;
        for (first, submission) in self.submitted.drain(..) {
            let answers = executable.wait(submission)?;
            if answers.iter().any(Result::is_err) {
                FAILURE_WARNING.call_once(|| {
                    tracing::warn!(
                        "the head's logits held NaN or infinity, which costs draft tokens but changes no reply"
                    );
                });
            }
            self.arrived.push((first, answers));
        }
        Ok(())
    }

    /// Returns the latest answer with this id that has been waited for.
    pub fn get(&self, id: u32) -> Option<&Answer> {
        self.arrived.iter().rev().find_map(|(first, answers)| answers.get(id.checked_sub(*first)? as usize))
    }
}
