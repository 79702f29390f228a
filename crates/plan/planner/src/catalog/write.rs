//! Adds what `flowrig bench` has measured to the text of a catalog, and leaves the rest as it was written.

use toml_edit::{DocumentMut, Item, Table, value};

use super::{Calibration, Catalog, CatalogError, VERSION, check_name, key};
use crate::Engine;

/// The peaks and sizes that `flowrig bench` has measured on a CPU machine.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub fp16_tflops: f64,
    pub int8_tops: f64,
    pub memory_gib: f64,
    pub bandwidth_gb_s: f64,
    pub threads: usize,
}

/// Returns the table `name` within `parent`, which is created, or converted from an inline one, if need be.
fn child<'a>(parent: &'a mut Table, name: &str) -> &'a mut Table {
    let item = parent.entry(name).or_insert(Item::None);
    if !item.is_table() {
        let mut table = std::mem::take(item).into_table().unwrap_or_default();
        table.set_implicit(true);
        *item = Item::Table(table);
    }
    item.as_table_mut().expect("it has been made one")
}

fn edit(text: &str, name: &str, change: impl FnOnce(&mut Table)) -> Result<String, CatalogError> {
    check_name(name)?;
    super::parse(text)?;
    let mut document: DocumentMut = text.parse().expect("it has just been parsed");
    document.entry("version").or_insert(value(i64::from(VERSION)));
    let devices = child(&mut document, "devices");
    let name = devices.iter().map(|(known, _)| known).find(|known| key(known) == key(name)).unwrap_or(name).to_owned();
    change(child(devices, &name));
    let text = document.to_string();
    Catalog::new(&text).map(|_| text)
}

pub fn with_machine(text: &str, name: &str, machine: &Machine) -> Result<String, CatalogError> {
    edit(text, name, |device| {
        device["generation"] = value("cpu");
        device["threads"] = value(machine.threads as i64);
        let Machine { fp16_tflops, int8_tops, memory_gib, bandwidth_gb_s, .. } = *machine;
        let names = ["fp16_tflops", "int8_tops", "memory_gib", "bandwidth_gb_s"];
        for (name, figure) in names.into_iter().zip([fp16_tflops, int8_tops, memory_gib, bandwidth_gb_s]) {
            device[name] = value(format!("{figure:.3e}").parse().unwrap_or(figure));
        }
    })
}

pub fn with_price(text: &str, name: &str, usd_per_hour: f64) -> Result<String, CatalogError> {
    edit(text, name, |device| {
        device.retain(|name, _| !["purchase_usd", "price_source", "price_date"].contains(&name));
        device["usd_per_hour"] = value(usd_per_hour);
    })
}

pub fn with_calibration(
    text: &str,
    name: &str,
    engine: Engine,
    calibration: &Calibration,
) -> Result<String, CatalogError> {
    let mut table = toml_edit::ser::to_document(calibration).expect("it has only names and numbers").into_table();
    child(&mut table, "constants");
    table.fmt();
    edit(text, name, |device| child(device, "calibrated")[&engine.to_string()] = Item::Table(table))
}
