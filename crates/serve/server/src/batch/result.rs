//! The lines of a batch's output, which are a stored format. Their ids say which *job* (a batch with its settings) and
//! which line they answer, so an output file is its own record of progress.

use std::io::{self, BufRead, Read};

use flowrig_protocol::ApiError;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Line;

/// The digit is the version of how ids are derived.
const ID_PREFIX: &str = "batch_req_1";
const LINE_START: &str = r#"{"id":""#;
const JOB_DIGITS: usize = 11;
const LINE_DIGITS: usize = 20;
pub(super) const ID_BYTES: usize = ID_PREFIX.len() + JOB_DIGITS + LINE_DIGITS;

/// The start that all ids of one job have in common.
pub(super) struct JobId(String);

impl JobId {
    pub fn new(settings: &str) -> Self {
        Self(format!("{ID_PREFIX}{}", &blake3::hash(settings.as_bytes()).to_hex()[..JOB_DIGITS]))
    }

    pub fn owns(&self, id: &[u8]) -> bool {
        id.starts_with(self.0.as_bytes())
    }

    pub fn result_id(&self, line: &Line) -> String {
        let hash = blake3::Hasher::new().update(&line.ordinal.to_le_bytes()).update(&line.bytes).finalize();
        format!("{}{}", self.0, &hash.to_hex()[..LINE_DIGITS])
    }
}

/// The response to one request. The body is JSON on one line.
pub(super) struct Answer {
    pub status: u16,
    pub body: String,
}

impl From<ApiError> for Answer {
    fn from(error: ApiError) -> Self {
        Self { status: error.status.as_u16(), body: error.openai_body().to_string() }
    }
}

pub(super) struct ResultLine {
    /// These include the line feed.
    pub bytes: Vec<u8>,
    pub is_error: bool,
}

impl ResultLine {
    pub fn new(id: &str, line: &Line, Answer { status, body }: Answer) -> Self {
        let error = (status != 200).then(|| {
            let parsed: Value = body.parse().unwrap_or_default();
            let error = parsed.get("error").unwrap_or(&parsed);
            let message = error["message"].as_str().or(error.as_str()).unwrap_or(&body);
            let message = format!("The request on line {} failed: {message}", line.number);
            json!({"message": message, "type": error["type"], "param": error["param"], "code": status})
        });
        let custom_id = line.entry().custom_id;
        let is_error = error.is_some();
        let error = Value::from(error);
        let response = format!(r#"{{"status_code":{status},"request_id":"{id}","body":{body}}}"#);
        let text =
            format!("{LINE_START}{id}\",\"custom_id\":{custom_id},\"response\":{response},\"error\":{error}}}\n");
        Self { bytes: text.into_bytes(), is_error }
    }

    /// Returns `None` if the bytes are not a whole result.
    pub fn parse(bytes: Vec<u8>) -> Option<Self> {
        #[derive(Deserialize)]
        struct Fields {
            error: Option<IgnoredAny>,
        }
        let fields: Fields = serde_json::from_slice(bytes.strip_suffix(b"\n")?).ok()?;
        (bytes.len() > LINE_START.len() + ID_BYTES).then_some(Self { is_error: fields.error.is_some(), bytes })
    }

    pub fn id(&self) -> &[u8] {
        &self.bytes[LINE_START.len()..][..ID_BYTES]
    }
}

/// What an output file holds in the place of one line's result.
pub(super) enum Found {
    Result(ResultLine),
    /// This is an error from before either the line or the settings were changed.
    Outdated(ResultLine),
    /// The file ends here, perhaps with the part of a result that a crash has left.
    Nothing,
    /// This is the same line's result in a job with other settings.
    OtherSettings,
    /// This is anything else, such as another batch's result or a file that is no output.
    Foreign,
}

/// Reads the result with this `id`, if it comes next.
pub(super) fn read(reader: &mut impl BufRead, id: &str, is_first: bool) -> io::Result<Found> {
    let expected = [LINE_START, id].concat().into_bytes();
    let mut bytes = Vec::new();
    reader.take(expected.len() as u64).read_until(b'\n', &mut bytes)?;
    // A machine that loses power may leave zeros in place of the last writes.
    let written = bytes.iter().position(|&byte| byte == 0 && !is_first).unwrap_or(bytes.len());
    let is_expected = expected.starts_with(&bytes[..written]);
    let (job, line) = expected.split_at(expected.len() - LINE_DIGITS);
    let has_other_settings = !is_expected && bytes.ends_with(line);
    if !is_expected && !has_other_settings && !bytes.starts_with(job) {
        return Ok(Found::Foreign);
    }
    reader.read_until(b'\n', &mut bytes)?;
    let is_torn = !bytes.ends_with(b"\n") || bytes.contains(&0);
    Ok(match ResultLine::parse(bytes) {
        Some(result) if is_expected => Found::Result(result),
        Some(result) if result.is_error => Found::Outdated(result),
        None if is_expected && is_torn => Found::Nothing,
        _ if has_other_settings => Found::OtherSettings,
        _ => Found::Foreign,
    })
}
