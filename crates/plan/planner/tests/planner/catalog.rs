//! Checks how a user's catalog changes the built-in devices.

use super::*;

/// The first release wrote this catalog, so every later one must open it.
const VERSION_1: &str = include_str!("../../../../../fixtures/stored/catalog-1.toml");

#[test]
fn a_file_changes_only_what_it_names() {
    let text = "usd_per_kwh = 0.2\n[devices.h100]\nusd_per_hour = 2\nprice_date = 2026-01-31\n\
        [devices.rack]\nlike = 'H100'\npurchase_usd = 26298\nlifetime_years = 3\nsupply = 16";
    let catalog = Catalog::new(text).unwrap();
    let built_in = Catalog::new("").unwrap();
    let h100 = catalog.device("H100").unwrap();
    let rack = catalog.device("RACK").unwrap();
    assert_eq!((&*h100.name, h100.usd_per_hour, &*h100.price_note), ("H100", Some(2.0), "your catalog, 2026-01-31"));
    assert_eq!((rack.bandwidth_gb_s, rack.generation, rack.supply), (3350.0, Generation::Hopper, Some(16)));
    assert_within(rack.usd_per_hour.unwrap(), 1.1399..1.1401);
    assert_eq!(catalog.device("a100 80gb").unwrap(), built_in.device("A100-80GB").unwrap());
}

#[test]
fn nodes_have_the_network_of_their_generation() {
    let catalog = Catalog::new(VERSION_1).unwrap();
    let network = ["A100-80GB", "H100", "H200", "B200"].map(|name| catalog.device(name).unwrap().network_gb_s);
    assert_eq!(network, [25.0, 50.0, 50.0, 100.0]);
}

#[test]
fn a_mistake_is_named_with_its_place() {
    for (text, words) in [
        ("[devices.H100]\nusd_per_huor = 2", "line 2, column 1 (usd_per_huor = 2): unknown field"),
        ("[devices.H100]\nusd_per_hour = -2", "line 2, column 16"),
        ("[devices.H100]\nusd_per_hour = nan", "expected a number from"),
        ("[devices.H100]\nusd_per_hour = 2,5", "line 2"),
        ("[devices.H100]\nusd_per_hour = 2\npurchase_usd = 9", "keep one"),
        ("[devices.new]\nusd_per_hour = 2", "new: `fp16_tflops` is missing"),
        ("[devices.new]\nlike = 'H1000'", "which is no device"),
        ("[devices.H100]\n[devices.h100]", "are one device"),
        ("[devices.'a;b']\nlike = 'H100'", "is no name"),
        ("version = 2\nnews = 1", "reads version 1"),
    ] {
        let message = Catalog::new(text).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_released_catalog_opens_and_takes_more_without_losing_anything() {
    let old = Catalog::new(VERSION_1).unwrap().device("this-machine").unwrap().clone();
    let calibration = &old.calibrated[&Engine::Flowrig];
    assert_eq!((old.threads, calibration.precision), (Some(2), Precision::Int8));
    Replica::new(&llama(), Setup::new(&old, Engine::Flowrig, Precision::Int8)).unwrap();

    for own in [
        format!("# Ours\n{VERSION_1}\n[devices.h100] # rented\nsupply = 4\n"),
        "# Ours\ndevices = {h100 = {supply = 4}} # rented".into(),
    ] {
        let text =
            with_price(&with_calibration(&own, "H100", Engine::Flowrig, calibration).unwrap(), "H100", 1.5).unwrap();
        let new = Catalog::new(&text).unwrap();
        let h100 = new.device("H100").unwrap();
        assert_eq!(
            (&h100.calibrated[&Engine::Flowrig], h100.supply, h100.usd_per_hour),
            (calibration, Some(4), Some(1.5))
        );
        assert_eq!(new.device("this-machine").ok(), Catalog::new(&own).unwrap().device("this-machine").ok());
        assert!(own.contains('{') || text.contains("# Ours") && text.contains("# rented"), "{text}");
    }
}
