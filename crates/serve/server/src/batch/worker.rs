//! Runs one line of a batch, in this process or on a server.

use std::sync::Arc;

use axum::http::StatusCode;
use flowrig_protocol::Caller;

use super::result::Answer;
use super::{Endpoint, Error, Line, Remote};
use crate::api::reply::Reply;
use crate::{Service, pooling};

/// Where a batch's lines run: on a model in this process, or on a server.
pub enum Worker {
    Local(Arc<Service>),
    Remote(Box<Remote>),
}

impl Worker {
    pub(super) async fn answer(&self, line: &Line, seed: Option<u64>) -> Result<Answer, Error> {
        // The seed depends on the line's place, so that neither resuming nor sharding changes its tokens.
        let seed = seed.map(|seed| seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ line.ordinal);
        match (line.entry().request, self) {
            (Err(error), _) => Ok(error.into()),
            (Ok((route, body)), Self::Local(service)) => run_here(Arc::clone(service), route, body.into(), seed).await,
            (Ok((route, body)), Self::Remote(remote)) => remote.send(route, body, seed).await,
        }
    }
}

async fn run_here(service: Arc<Service>, route: Endpoint, body: String, seed: Option<u64>) -> Result<Answer, Error> {
    let caller = Caller { seed, ..Caller::now() };
    let reply = match route {
        Endpoint::Generating(route) => {
            async { Reply::start(route, service, body, caller, Default::default()).await?.into_json().await }.await
        }
        Endpoint::Pooling(route) => pooling::answer(route, service, body, caller).await,
    };
    match reply {
        Ok(body) => Ok(Answer { status: 200, body }),
        Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => Err(Error(error.to_string())),
        Err(error) => Ok(error.into()),
    }
}
