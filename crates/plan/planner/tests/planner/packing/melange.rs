//! Checks the file format of the Mélange paper's solver.

use flowrig_planner::packing::melange::answer;
use serde_json::{Value, json};

fn input() -> Value {
    json!({
        "gpu_info": {
            "small": {"cost": 0.7, "tputs": [[2, 0], [1, 0]]},
            "large": {"cost": 3.67, "tputs": [[4, 4], [3, 0]]},
        },
        "workload_distribution": [[0.5, 0.25], [0.25, 0]],
        "total_request_rate": 8,
    })
}

fn changed(pointer: &str, value: Value) -> Value {
    let mut input = input();
    input["slice_factor"] = json!(1);
    *input.pointer_mut(pointer).unwrap() = value;
    input
}

fn solved(input: Value) -> String {
    answer(&input.to_string()).unwrap().to_json().to_string()
}

fn error(text: &str) -> String {
    let error = answer(text).unwrap_err().to_string();
    assert_eq!(error.lines().count(), 1, "{error}");
    error
}

#[test]
fn answers_in_the_files_order_without_dust() {
    let expected = r#"{"small":4,"large":1,"cost":6.47}"#;
    assert_eq!(solved(input()), expected);
    assert_eq!(solved(json!({"input": input(), "optimal_cost": 1})), expected);
    assert_eq!(answer(&input().to_string()).unwrap().lower_bound, 6.47);
    let three = changed("/workload_distribution", json!([[0.75, 0], [0, 0]]));
    assert_eq!(solved(three), r#"{"small":3,"large":0,"cost":2.1}"#);
}

#[test]
fn finer_slices_fill_spare_room() {
    assert_eq!(solved(changed("/slice_factor", json!(2))), r#"{"small":3,"large":1,"cost":5.77}"#);
}

#[test]
fn no_requests_need_no_gpus() {
    assert_eq!(solved(changed("/total_request_rate", json!(0))), r#"{"small":0,"large":0,"cost":0.0}"#);
}

#[test]
fn shares_are_used_as_they_are() {
    let doubled = changed("/workload_distribution", json!([[1, 0.5], [0.5, 0]]));
    assert_eq!(solved(doubled), solved(changed("/total_request_rate", json!(16))));
}

#[test]
fn errors_name_the_field() {
    let many_gpus: Value = (0..65).map(|index| (index.to_string(), json!({}))).collect();
    for (pointer, value, expected) in [
        ("", json!([]), "it must hold a JSON object"),
        ("", json!({"input": {}}), "`total_request_rate` is missing"),
        ("/total_request_rate", json!(-1), "`total_request_rate` is -1, but must be a number, 0 or more"),
        ("/total_request_rate", json!(1e308), "`workload_distribution[0][0]` would need over a billion"),
        ("/slice_factor", json!(0), "`slice_factor` is 0, but must be a whole number from 1 to 1024"),
        ("/slice_factor", json!(1.5), "`slice_factor` is 1.5"),
        ("/slice_factor", json!(1025), "`slice_factor` is 1025"),
        ("/workload_distribution", json!([]), "`workload_distribution` is a list of 0"),
        ("/workload_distribution/0", json!(vec![0; 513]), "`workload_distribution[0]` is a list of 513"),
        ("/workload_distribution/1", json!([1]), "`workload_distribution[1]` is a list of 1, but must be a list of 2"),
        ("/workload_distribution/1/0", json!("1"), "`workload_distribution[1][0]` is a string"),
        ("/workload_distribution/1/1", json!(0.1), "`workload_distribution[1][1]` has requests, but"),
        ("/gpu_info", json!({}), "`gpu_info` is an object with 0 keys"),
        ("/gpu_info", many_gpus, "`gpu_info` is an object with 65 keys"),
        ("/gpu_info", json!({"cost": {}}), "`gpu_info` has a GPU named `cost`"),
        ("/gpu_info", json!({"a\nb": {}}), "`gpu_info.a\\nb.cost` is missing"),
        ("/gpu_info/small", json!(1), "`gpu_info.small` is 1, but must be an object"),
        ("/gpu_info/small/cost", json!(-1), "`gpu_info.small.cost` is -1"),
        ("/gpu_info/small/cost", json!(1_000_001), "`gpu_info.small.cost` is 1000001"),
        ("/gpu_info/large/tputs", json!([[1, 1]]), "`gpu_info.large.tputs` is a list of 1"),
        ("/gpu_info/large/tputs/1/0", json!(null), "`gpu_info.large.tputs[1][0]` is null"),
    ] {
        let error = error(&changed(pointer, value).to_string());
        assert!(error.starts_with(expected), "{error}");
    }
    assert!(error("{").starts_with("it is not valid JSON"));
}
