//! The linear algebra of a simplex basis. [`super::linear_program`] defines bucket, slice, kind, route and supply.
//!
//! Each bucket has one basic route, its key, which takes whatever slices the others leave. That removes the buckets'
//! equations (Dantzig and Van Slyke's generalised upper bounding), and the matrix that remains, with a row for each
//! kind and supply, is small enough to invert afresh at every step.

use super::linear_program::{Bounds, LinearProgram};

#[derive(Clone)]
pub struct Basis {
    /// One route for each bucket.
    keys: Vec<usize>,
    /// One variable for each row.
    others: Vec<usize>,
}

impl Basis {
    /// Puts each bucket on the kind that serves it most cheaply, which is optimal while no bound is in the way.
    pub fn cheapest(program: &LinearProgram) -> Self {
        let others =
            (0..program.rows()).map(|row| if row < program.kinds() { program.count(row) } else { program.slack(row) });
        Self { keys: program.cheapest_routes().collect(), others: others.collect() }
    }

    pub fn variables(&self) -> impl Iterator<Item = usize> {
        self.keys.iter().chain(&self.others).copied()
    }

    pub fn exchange(&mut self, program: &LinearProgram, leaving: usize, entering: usize) {
        let bucket = program.bucket_of(leaving);
        if let Some(other) = self.others.iter_mut().find(|other| **other == leaving) {
            *other = entering;
        } else if let Some(index) = bucket {
            if program.bucket_of(entering) == bucket {
                self.keys[index] = entering;
            } else if let Some(other) = self.others.iter_mut().find(|other| program.bucket_of(**other) == bucket) {
                self.keys[index] = std::mem::replace(other, entering);
            }
        }
    }

    /// Inverts the basis by Gauss-Jordan elimination. Returns `None` if rounding errors have made it singular.
    pub fn invert<'a>(&'a self, program: &'a LinearProgram) -> Option<Inverse<'a>> {
        let size = self.others.len();
        let width = 2 * size;
        let mut matrix = vec![0.0; size * width];
        for (column, &variable) in self.others.iter().enumerate() {
            program.column(variable, |row, value| matrix[row * width + column] += value);
            if let Some(bucket) = program.bucket_of(variable) {
                program.column(self.keys[bucket], |row, value| matrix[row * width + column] -= value);
            }
            matrix[column * width + size + column] = 1.0;
        }
        let mut pivot_row = vec![0.0; width];
        for column in 0..size {
            let magnitude = |row: &usize| matrix[row * width + column].abs();
            let best = (column..size).max_by(|a, b| magnitude(a).total_cmp(&magnitude(b)))?;
            let scale = Some(matrix[best * width + column].recip()).filter(|scale| scale.is_finite())?;
            pivot_row.iter_mut().zip(&matrix[best * width..]).for_each(|(to, from)| *to = from * scale);
            matrix.copy_within(column * width..(column + 1) * width, best * width);
            for row in matrix.chunks_exact_mut(width) {
                let factor = row[column];
                if factor != 0.0 {
                    row.iter_mut().zip(&pivot_row).for_each(|(to, from)| *to -= factor * from);
                }
            }
            matrix[column * width..][..width].copy_from_slice(&pivot_row);
        }
        Some(Inverse { program, basis: self, matrix })
    }
}

pub struct Inverse<'a> {
    program: &'a LinearProgram<'a>,
    basis: &'a Basis,
    /// The identity, with the inverse to its right.
    matrix: Vec<f64>,
}

impl Inverse<'_> {
    /// Returns each basic variable other than the keys, with its row of the inverse.
    fn rows(&self) -> impl Iterator<Item = (usize, &[f64])> {
        let size = self.basis.others.len();
        let row = move |index: usize| &self.matrix[(2 * index + 1) * size..][..size];
        self.basis.others.iter().enumerate().map(move |(index, &variable)| (variable, row(index)))
    }

    /// Sets the basic variables so that every equation holds.
    pub fn balance(&self, values: &mut [f64]) {
        let Self { program, basis, .. } = *self;
        basis.variables().for_each(|variable| values[variable] = 0.0);
        let mut rest: Vec<f64> = (0..program.rows()).map(|row| program.right_side(row)).collect();
        for (routes, &key) in program.buckets.iter().zip(&basis.keys) {
            values[key] = f64::from(program.problem.slices) - values[routes.clone()].iter().sum::<f64>();
        }
        for (variable, &value) in values.iter().enumerate() {
            program.column(variable, |row, coefficient| rest[row] -= coefficient * value);
        }
        for (variable, row) in self.rows() {
            values[variable] = row.iter().zip(&rest).map(|(a, b)| a * b).sum();
            if let Some(bucket) = program.bucket_of(variable) {
                values[basis.keys[bucket]] -= values[variable];
            }
        }
    }

    /// Returns the prices at which each basic variable is worth just what it costs.
    pub fn prices(&self, cost: impl Fn(usize) -> f64) -> Prices {
        let Self { program, basis, .. } = *self;
        let mut rows = vec![0.0; program.rows()];
        for (variable, row) in self.rows() {
            let cost = cost(variable) - program.bucket_of(variable).map_or(0.0, |bucket| cost(basis.keys[bucket]));
            rows.iter_mut().zip(row).for_each(|(price, entry)| *price += cost * entry);
        }
        let bucket_price = |&key: &usize| cost(key) - rows[program.routes[key].kind] * program.routes[key].load;
        Prices { buckets: basis.keys.iter().map(bucket_price).collect(), rows }
    }
}

/// Dual values: what one unit of each equation is worth.
pub struct Prices {
    rows: Vec<f64>,
    buckets: Vec<f64>,
}

impl Prices {
    #[inline]
    pub fn worth(&self, program: &LinearProgram, variable: usize) -> f64 {
        let mut worth = program.bucket_of(variable).map_or(0.0, |bucket| self.buckets[bucket]);
        program.column(variable, |row, coefficient| worth += self.rows[row] * coefficient);
        worth
    }

    /// Returns the Lagrangian bound: whatever the prices, nothing within `bounds` costs less.
    pub fn lower_bound(&self, program: &LinearProgram, bounds: &[Bounds], cost: impl Fn(usize) -> f64) -> f64 {
        let rows = self.rows.iter().enumerate().map(|(row, price)| price * program.right_side(row));
        let buckets = self.buckets.iter().map(|price| price * f64::from(program.problem.slices));
        let variables = bounds.iter().enumerate().map(|(variable, bounds)| {
            let reduced = cost(variable) - self.worth(program, variable);
            reduced * if reduced < 0.0 { bounds.high } else { bounds.low }
        });
        // Large terms that cancel must not pass their rounding errors off as a bound.
        rows.chain(buckets).chain(variables).map(|term| term - 1e-13 * term.abs()).sum()
    }
}
