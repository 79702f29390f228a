//! `flowrig devices` lists the hardware of every backend.

use std::io::Write;

use anyhow::Result;
use flowrig_runtime::backends;
use serde_json::Value;

pub fn run(is_json: bool) -> Result<()> {
    let listings = backends::all().map(|backend| backend.list()).collect::<Result<Vec<_>>>()?.into_iter();
    let text = if is_json {
        format!("{:#}", Value::from_iter(listings.map(|listing| (listing.field, listing.value))))
    } else {
        Vec::from_iter(listings.flat_map(|listing| listing.lines)).join("\n")
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
