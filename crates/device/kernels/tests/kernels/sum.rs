//! Checks that row sums are added in a fixed order, on which ranks rely to get the same bits.

use flowrig_kernels::Store;

use crate::{bits, kernels_for_each_isa, matrix_of, random_rows};

#[test]
fn terms_are_summed_in_their_order_before_they_are_stored() {
    let (terms, start) = (random_rows(1, 4, 70), random_rows(2, 5, 70));
    for (mut kernels, store) in kernels_for_each_isa(2).zip([Store::Add, Store::Overwrite].into_iter().cycle()) {
        let mut output = matrix_of(&mut kernels, &start);
        kernels
            .sum_rows(&mut output, 0..5, store, &|row, listed| listed.extend(terms[..row].iter().map(Vec::as_slice)));
        let expected = |(row, start): (usize, &Vec<f32>)| {
            let sum = |column: usize| terms[..row].iter().fold(0.0, |sum, term| sum + term[column]);
            Vec::from_iter((0..70).map(|column| sum(column) + if store == Store::Add { start[column] } else { 0.0 }))
        };
        let actual = Vec::from_iter(output.rows_mut().map(|row| row.to_vec()));
        assert_eq!(bits(&actual.concat()), bits(&Vec::from_iter(start.iter().enumerate().flat_map(expected))));
    }
}
