//! Checks an input of the Mélange solver, and states it as a packing [`Problem`]. A *bucket* is one cell of
//! `workload_distribution`, which is a class of requests by their lengths.

use serde_json::Value;

use super::Error;
use super::field::Field;
use crate::packing::problem::{Kind, MAX_LOAD, Problem};

const MAX_GPUS: usize = 64;
const MAX_BUCKETS: usize = 1024;
const MAX_SLICES: f64 = 1024.0;
const MAX_COST: f64 = 1e6;

/// Returns the GPUs' names, and a problem with a kind for each GPU and only the buckets that have requests.
pub fn read(file: &Value) -> Result<(Vec<String>, Problem), Error> {
    let value = file.get("input").filter(|_| file.get("gpu_info").is_none()).unwrap_or(file);
    if !value.is_object() {
        return Err(Error::NotAnObject);
    }
    let input = Field { path: String::new(), value };
    let slices = slices(&input)?;
    let total_rate = input.get("total_request_rate")?.amount()?;
    let distribution = input.get("workload_distribution")?;
    let dimensions = Dimensions::of(&distribution)?;
    let shares = dimensions.read(&distribution)?;
    let busy: Vec<usize> = (0..shares.len()).filter(|&bucket| total_rate > 0.0 && shares[bucket] > 0.0).collect();

    let gpus = input.get("gpu_info")?;
    let names = names(&gpus)?;
    let mut kinds = Vec::new();
    for name in &names {
        let gpu = gpus.get(name)?;
        let expected = format!("a number from 0 to {MAX_COST}");
        let cost = gpu.get("cost")?.number(|cost| (0.0..=MAX_COST).contains(&cost), &expected)?;
        let throughputs = dimensions.read(&gpu.get("tputs")?)?;
        let load =
            |&bucket: &usize| (throughputs[bucket] > 0.0).then(|| total_rate * shares[bucket] / throughputs[bucket]);
        kinds.push(Kind { cost, loads: busy.iter().map(load).collect(), takes: None });
    }
    for (index, bucket) in busy.iter().enumerate() {
        let field = format!("{}[{}][{}]", distribution.path, bucket / dimensions.columns, bucket % dimensions.columns);
        match kinds.iter().filter_map(|kind| kind.loads[index]).reduce(f64::min) {
            None => return Err(Error::Unserved { field }),
            Some(load) if load > MAX_LOAD => return Err(Error::Overloaded { field }),
            Some(_) => {}
        }
    }
    Ok((names, Problem { kinds, slices, supplies: Vec::new() }))
}

fn slices(input: &Field) -> Result<u32, Error> {
    let Ok(field) = input.get("slice_factor") else { return Ok(1) };
    let fits = |slices: f64| slices.fract() == 0.0 && (1.0..=MAX_SLICES).contains(&slices);
    Ok(field.number(fits, &format!("a whole number from 1 to {MAX_SLICES}"))? as u32)
}

fn names(gpus: &Field) -> Result<Vec<String>, Error> {
    let entries = gpus.object()?;
    if !(1..=MAX_GPUS).contains(&entries.len()) {
        return Err(gpus.invalid(format!("an object with 1 to {MAX_GPUS} GPUs")));
    }
    if entries.contains_key("cost") {
        return Err(Error::GpuNamedCost);
    }
    Ok(entries.keys().cloned().collect())
}

/// All matrices in the input have the same dimensions.
struct Dimensions {
    rows: usize,
    columns: usize,
}

impl Dimensions {
    fn of(distribution: &Field) -> Result<Self, Error> {
        let expected = format!("a list of 1 to {MAX_BUCKETS} rows");
        let rows = distribution.items(|rows| (1..=MAX_BUCKETS).contains(&rows), &expected)?;
        let most = MAX_BUCKETS / rows.len();
        let expected = format!("a list of 1 to {most} numbers, for at most {MAX_BUCKETS} buckets in all");
        let columns = rows[0].items(|columns| (1..=most).contains(&columns), &expected)?;
        Ok(Self { rows: rows.len(), columns: columns.len() })
    }

    /// Returns a matrix's numbers, row after row.
    fn read(&self, matrix: &Field) -> Result<Vec<f64>, Error> {
        let as_many_rows = format!("a list of {} rows, like `workload_distribution`", self.rows);
        let as_many_columns = format!("a list of {} numbers, like `workload_distribution[0]`", self.columns);
        let mut amounts = Vec::new();
        for row in matrix.items(|rows| rows == self.rows, &as_many_rows)? {
            for cell in row.items(|columns| columns == self.columns, &as_many_columns)? {
                amounts.push(cell.amount()?);
            }
        }
        Ok(amounts)
    }
}
