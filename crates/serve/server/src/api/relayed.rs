//! Writes a reply as the frames that a router reads, and continues one that another worker has begun. Each frame but
//! the last has a *mark*, which records one token. After a failover, the router sends the next worker the marks so far.

use std::convert::Infallible;

use bytes::Bytes;
use flowrig_protocol::cluster::Frame;
use flowrig_protocol::{ApiError, Route, off_thread};
use futures_util::{Stream, stream};

use super::reply::Reply;
use crate::Delta;
use crate::output::Gathered;

pub(crate) struct RelayedReply {
    route: Route,
    reply: Reply,
    /// The deltas of a reply that is not streamed wait here for its end.
    gathered: Gathered,
}

impl RelayedReply {
    /// Replays the job's marks, which brings the writer to where the last worker's was.
    pub async fn resume(route: Route, reply: Reply) -> Result<Self, ApiError> {
        let mut relayed = Self { route, gathered: Gathered::default(), reply };
        if relayed.reply.output.job.origin.marks.is_empty() {
            return Ok(relayed);
        }
        off_thread(move || {
            for index in 0..relayed.reply.output.job.origin.marks.len() {
                let delta = relayed.reply.output.replay(index)?;
                match relayed.reply.wants_stream {
                    true => relayed.reply.writer.replay(&relayed.reply.output, delta),
                    false => relayed.gathered.add(delta),
                }
            }
            Ok(relayed)
        })
        .await
    }

    fn write(&mut self, delta: Delta) -> String {
        if self.reply.wants_stream {
            return self.reply.writer.delta(&self.reply.output, delta);
        }
        self.gathered.add(delta);
        String::new()
    }

    /// Returns whether another worker could continue the reply from its marks. Marks hold no logprobs, so a reply with
    /// logprobs that is not streamed sends no marks, and starts again if its worker is lost.
    fn is_resumable(&self) -> bool {
        let job = &self.reply.output.job;
        self.reply.wants_stream || job.logprobs.is_none() && job.prompt_logprobs.is_none()
    }

    pub fn into_frames(self) -> impl Stream<Item = Result<Bytes, Infallible>> {
        stream::unfold(Some(self), async |relayed| {
            let mut relayed = relayed?;
            loop {
                let delta = match relayed.reply.output.next().await {
                    Ok(Some(delta)) => delta,
                    ending => return Some((Ok(relayed.end(ending.err()).await.to_bytes()), None)),
                };
                let is_large = delta.is_large();
                let write = move || (Frame::Delta(delta.mark, relayed.write(delta)), relayed);
                let frame;
                (frame, relayed) = if is_large { off_thread(|| Ok(write())).await.ok()? } else { write() };
                if relayed.is_resumable() {
                    return Some((Ok(frame.to_bytes()), Some(relayed)));
                }
            }
        })
    }

    async fn end(self, error: Option<ApiError>) -> Frame {
        let Self { route, reply: Reply { output, wants_stream, mut writer }, gathered } = self;
        let failure = |error: &ApiError, text| Frame::End { status: error.status.as_u16(), text };
        let text = match error {
            Some(error) if wants_stream => return failure(&error, writer.fail(&output, &error)),
            Some(error) => Err(error),
            None if wants_stream => Ok(writer.end(&output)),
            None => off_thread(move || Ok(writer.whole(&output, gathered.into_choices()))).await,
        };
        match text {
            Ok(text) => Frame::End { status: 200, text },
            Err(error) => failure(&error, route.error_body(&error).to_string()),
        }
    }
}
