//! What the names of GGUF files say: their quantization, and their place among the parts of a split model.

const EXTENSION: &str = ".gguf";
/// Files with this in their name are image encoders, which lie beside their models under the same quantizations.
const IMAGE_ENCODER: &str = "mmproj";

/// Returns the stem, the part's number and the count of parts from a name such as `STEM-00001-of-00003.gguf`.
fn split(name: &str) -> Option<(&str, usize, usize)> {
    let number =
        |digits: &str| digits.parse().ok().filter(|number| format!("{number:05}") == digits && *number < 100_000);
    let (rest, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
    let (stem, own) = rest.rsplit_once('-')?;
    Some((stem, number(own)?, number(count)?)).filter(|&(_, own, count)| (1..=count).contains(&own))
}

/// Returns the names of all files of the model that `name` belongs to, in order.
pub(crate) fn parts(name: &str) -> Vec<String> {
    let Some((stem, _, count)) = split(name) else { return vec![name.into()] };
    (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}{EXTENSION}")).collect()
}

/// Returns the name and the stem of each model's first file.
fn models<'a>(files: impl Iterator<Item = &'a str>) -> impl Iterator<Item = (&'a str, &'a str)> {
    let is_inside = |name: &&str| name.split('/').all(|part| !["", ".", ".."].contains(&part));
    files.filter(is_inside).filter(|name| !name.contains(IMAGE_ENCODER)).filter_map(|name| match split(name) {
        Some((stem, number, _)) => (number == 1).then_some((name, stem)),
        None => Some((name, name.strip_suffix(EXTENSION)?)),
    })
}

/// Returns the first file of the one model whose name ends in `wanted`, such as `Q4_K_M`, or says what is wrong.
pub(crate) fn choose<'a>(files: impl Iterator<Item = &'a str>, wanted: &str) -> Result<&'a str, String> {
    let ending = wanted.trim_end_matches(EXTENSION).to_lowercase();
    let mut models = Vec::from_iter(models(files));
    // If a model is there both whole and split, the whole file has the shorter name, and is kept.
    models.sort_by_key(|&(name, stem)| (stem, name.len()));
    models.dedup_by_key(|&mut (_, stem)| stem);
    // The ending may not follow `_`, or `K_M` would match `Q4_K_M`.
    let is_wanted = |(_, stem): &&(&str, &str)| {
        stem.to_lowercase().strip_suffix(&ending).is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '/']))
    };
    let list = |models: &[(&str, &str)]| Vec::from_iter(models.iter().map(|model| model.1)).join(", ");
    match Vec::from_iter(models.iter().filter(is_wanted).copied())[..] {
        [(name, _)] => Ok(name),
        [] if models.is_empty() => Err("it has no GGUF files".into()),
        [] => Err(format!("none of its GGUF files ends in {wanted}: {}", list(&models))),
        ref several => Err(format!("several of its GGUF files end in {wanted}: {}", list(several))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantization_names_exactly_one_model() {
        let files = ["a-BF16.gguf", "a-f16.gguf", "mmproj-a-f16.gguf", "../a-Q2_K.gguf", "a.Q4_0.gguf", "b.Q4_0.gguf"];
        let parts = parts("Q8_0/a-Q8_0-00002-of-00002.gguf");
        let chosen = |wanted| choose(files.into_iter().chain(parts.iter().map(String::as_str)), wanted);
        assert_eq!(chosen("F16"), Ok("a-f16.gguf"));
        assert_eq!(chosen("q8_0"), Ok("Q8_0/a-Q8_0-00001-of-00002.gguf"));
        assert_eq!(chosen("b.Q4_0.gguf"), Ok("b.Q4_0.gguf"));
        assert!(chosen("Q4_0").unwrap_err().ends_with("end in Q4_0: a.Q4_0, b.Q4_0"));
        assert_eq!(choose(["a-Q8_0-00001-of-00002.gguf", "a-Q8_0.gguf"].into_iter(), "Q8_0"), Ok("a-Q8_0.gguf"));
        assert!(chosen("Q2_K").unwrap_err().starts_with("none"));
    }
}
