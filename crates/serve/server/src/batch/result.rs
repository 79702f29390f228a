//! The lines of a batch's output, which are a stored format. Their ids say which *job* (a batch with its settings) and
//! which line they answer, so an output file is its own record of progress.

use std::io::{self, BufRead, Read};

use flowrig_protocol::ApiError;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Line;
use super::job::{ID_BYTES, JobId, LINE_DIGITS};

const LINE_START: &str = r#"{"id":""#;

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
    pub fn new(job: &JobId, line: &Line, Answer { status, body }: Answer) -> Self {
        let error = (status != 200).then(|| {
            let parsed: Value = body.parse().unwrap_or_default();
            let error = parsed.get("error").unwrap_or(&parsed);
            let message = error["message"].as_str().or(error.as_str()).unwrap_or(&body);
            let message = format!("The request on line {} failed: {message}", line.number);
            json!({"message": message, "type": error["type"], "param": error["param"], "code": status})
        });
        let id = job.result_id(line);
        let request_id = job.request_id(line);
        let custom_id = line.entry().custom_id;
        let is_error = error.is_some();
        let error = Value::from(error);
        let response = format!(r#"{{"status_code":{status},"request_id":"{request_id}","body":{body}}}"#);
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

    pub fn request_id(&self) -> String {
        let result: Value = serde_json::from_slice(&self.bytes).unwrap_or_default();
        result["response"]["request_id"].as_str().unwrap_or_default().to_owned()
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
    OtherSettings(ResultLine),
    /// This is a success of this job, for another request than the line now holds.
    Edited,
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
        Some(result) if has_other_settings => Found::OtherSettings(result),
        Some(_) => Found::Edited,
        None if is_expected && is_torn => Found::Nothing,
        _ => Found::Foreign,
    })
}
