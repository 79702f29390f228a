//! Where a router learns of workers, and which pool they are in.

use crate::routing::is_pool_name;

/// `[POOL=]PLACE`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source<Place> {
    pub pool: Option<String>,
    pub place: Place,
}

impl<Place> Source<Place> {
    pub fn parse<Error>(text: &str, place: impl FnOnce(&str) -> Result<Place, Error>) -> Result<Self, Error> {
        let pooled = text.split_once('=').filter(|(pool, _)| is_pool_name(pool));
        Ok(Self { pool: pooled.map(|(pool, _)| pool.into()), place: place(pooled.map_or(text, |(_, rest)| rest))? })
    }
}
