//! The properties that must hold for any input. The fuzz targets check the same ones.

use std::sync::LazyLock;

use flowrig_scheduler::Limits;
use flowrig_server::batch::{Line, Lines};
use flowrig_server::{GenerationDefaults, Route, ServedModel, read_job};
use flowrig_text::{Dialect, ReasoningFormat, Tokenizer, ToolFormat};

const CONTEXT: usize = 2000;

static MODELS: LazyLock<[ServedModel; ToolFormat::ALL.len()]> = LazyLock::new(|| ToolFormat::ALL.map(model));

fn model(format: ToolFormat) -> ServedModel {
    let template = include_str!("../../../../../fixtures/chat-bf16/chat_template.jinja");
    let tokenizer = Tokenizer::from_json(include_str!("../../../../../fixtures/chat-bf16/tokenizer.json")).unwrap();
    let mut dialect = Dialect::new(template, None, &Default::default(), &tokenizer).unwrap();
    dialect.tool_format = format;
    dialect.reasoning_format = Some(ReasoningFormat::THINK);
    ServedModel {
        names: vec!["m".into()],
        root: "m".into(),
        tokenizer: tokenizer.into(),
        special_tokens: Default::default(),
        chat_bos: None,
        template_source: Some(template.into()),
        template_variables: Default::default(),
        dialect: Ok(dialect),
        defaults: GenerationDefaults { end_tokens: vec![2], ..GenerationDefaults::default() },
        chat_sampling: None,
        pooler: None,
        pictures: Err("it has no image encoder".into()),
        limits: Limits { max_model_len: CONTEXT, cache_tokens: CONTEXT, vocab_size: 448, ..Limits::default() },
        grammars: Default::default(),
        fingerprint: String::new(),
    }
}

/// A body becomes a job within the limits, or is the client's error. `variant` picks the route and the tool format.
pub fn request_is_accepted(variant: usize, body: &[u8]) -> bool {
    let route = Route::ALL[variant % 4];
    let model = &MODELS[variant / 4 % MODELS.len()];
    match read_job(route, model, body).and_then(|job| job.check(model)) {
        Ok((prompt, output)) => assert!(prompt > 0 && prompt + output <= 1024 * CONTEXT),
        Err(error) => {
            let message = error.to_string();
            assert!(error.status.is_client_error() && !message.contains("internal error"), "{message}");
            assert!((10..1100).contains(&message.len()), "{message}");
            return false;
        }
    }
    true
}

/// A file is refused whole, or gives numbered lines, each with a request or an error.
pub fn batch_lines(file: &[u8]) -> Option<Vec<Line>> {
    let lines: Vec<Line> = Lines::new(file).ok()?.collect::<Result<_, _>>().ok()?;
    assert!(lines.is_sorted_by(|a, b| a.number < b.number && a.ordinal + 1 == b.ordinal));
    for line in &lines {
        assert!(!line.bytes.is_empty() && !line.bytes.contains(&b'\n') && !line.bytes.contains(&b'\r'));
        let entry = line.entry();
        match entry.request {
            Ok((_, body)) => assert!(body.starts_with('{') && body.ends_with('}') && entry.custom_id.get() != "null"),
            Err(error) => assert!(error.status.is_client_error()),
        }
    }
    Some(lines)
}
