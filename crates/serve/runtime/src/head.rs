//! Finds the learned drafter that the settings ask for, and checks it against the served model. Here that is a *head*,
//! which runs within the served model's program, unlike a draft model.

use std::sync::OnceLock;

use anyhow::{Context, Result, bail};
use flowrig_checkpoint::{Folder, Tensors, files};
use flowrig_spec::{ConfigError, DrafterSpec, Method, ModelSpec};
use flowrig_weights::dummy::drafter_tensors;
use flowrig_weights::{SpecError, Weights};
use tracing::warn;

use crate::settings::{DraftMethod, HeadMethod, HeadSettings, ModelSettings};

const CONTEXT: &str = "the head of --speculative-config";
const FROM_ORIGINAL: &str = "name the checkpoint that it was made from as the `model` there";

/// Says why flowrig runs no such head, and what to do. Any other error means that the head is faulty.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unsupported(String);

pub(crate) struct HeadFiles {
    spec: DrafterSpec,
    /// This is `None` if the head is in the served model's checkpoint.
    folder: Option<Folder>,
    tensors: OnceLock<Tensors>,
}

/// Returns the head that the settings name. A draft `model` is one if its config says so.
fn head_settings(settings: &ModelSettings) -> Option<HeadSettings> {
    match &settings.speculation.as_ref()?.method {
        DraftMethod::Head(head) => Some(head.clone()),
        DraftMethod::Model(draft) => {
            // Loading it as a draft model reports a config that cannot be read.
            let config = settings.hub.read_config(&draft.model, draft.revision.as_deref()).ok()?;
            let model = Some(draft.model.clone());
            let head = HeadSettings { method: HeadMethod::Eagle3, model, revision: draft.revision.clone() };
            DrafterSpec::is_eagle3(&config).then_some(head)
        }
        DraftMethod::Ngram(_) | DraftMethod::Unsupported(_) => None,
    }
}

impl HeadFiles {
    /// Reads the config of the head, if there is one, for the `target` in `served` and sequences of up to `max_len`.
    ///
    /// A head changes no reply. So one of a kind that flowrig cannot run is left out with a warning, like a method that
    /// it does not have, and only a head that is faulty is an error.
    pub fn read(settings: &ModelSettings, served: &Folder, target: &ModelSpec, max_len: usize) -> Result<Option<Self>> {
        let Some(head) = head_settings(settings) else { return Ok(None) };
        match Self::read_head(&head, settings, served, target, max_len) {
            Err(reason) if reason.is::<Unsupported>() => {
                warn!("--speculative-config has no effect, since {reason}");
                Ok(None)
            }
            files => files.map(Some).context(CONTEXT),
        }
    }

    fn read_head(
        head: &HeadSettings,
        settings: &ModelSettings,
        served: &Folder,
        target: &ModelSpec,
        max_len: usize,
    ) -> Result<Self> {
        if settings.ranks.pipeline_parallel_size > 1 {
            let remedy = "use --tensor-parallel-size, or the method \"ngram\"";
            bail!(Unsupported(format!("a head cannot run with --pipeline-parallel-size; {remedy}")));
        }
        let model = head.model.as_ref().filter(|model| **model != settings.model || head.revision.is_some());
        let folder = model.map(|model| settings.hub.locate_weights(model, head.revision.as_deref())).transpose()?;
        let source = folder.as_ref().unwrap_or(served);
        let mut spec = read_spec(head.method, source, target)?;
        spec.stack = spec.stack.up_to(max_len);
        let dummy = settings.has_dummy_weights.then(|| drafter_tensors(source, target, &spec)).transpose()?;
        let folder = folder.filter(|_| dummy.is_none());
        Ok(Self { spec, folder, tensors: dummy.map(OnceLock::from).unwrap_or_default() })
    }

    /// Adds the head to the served model's `weights`, which were found in `served`.
    pub fn attach<'a>(&'a self, weights: Weights<'a>, served: &'a Tensors) -> Result<Weights<'a>> {
        let own = self.own_tensors().context(CONTEXT)?;
        weights.with_drafter(&self.spec, own.unwrap_or(served), served).context(CONTEXT)
    }

    /// Opens the head's tensors, after any download, unless they are among the served model's.
    fn own_tensors(&self) -> Result<Option<&Tensors>> {
        if let (Some(folder), None) = (&self.folder, self.tensors.get()) {
            _ = self.tensors.set(folder.tensors()?);
        }
        Ok(self.tensors.get())
    }

    /// Returns what tells one head from another, given that the served model is the same.
    pub fn identity(&self) -> Result<String> {
        let files = self.folder.as_ref().map(Folder::fingerprint).transpose().context(CONTEXT)?;
        let method = if self.spec.is_mtp() { "MTP" } else { "EAGLE-3" };
        Ok(files.map_or(method.into(), |hash| format!("{method} from files of hash {hash:.16}")))
    }
}

fn read_spec(method: HeadMethod, source: &Folder, target: &ModelSpec) -> Result<DrafterSpec> {
    let is_mtp = method == HeadMethod::Mtp;
    let remedy = if is_mtp { FROM_ORIGINAL } else { "use the head's safetensors" };
    if source.gguf().is_some() {
        bail!(Unsupported(format!("no head is read from a GGUF file; {remedy}")));
    }
    let read = if is_mtp { DrafterSpec::mtp } else { DrafterSpec::eagle3 };
    let path = source.path(files::CONFIG);
    match read(&source.config()?, target) {
        Ok(spec) if spec.stack.quantization.method == Method::Own => {
            bail!(Unsupported(format!("a folder of `flowrig quantize` has no head; {remedy}")))
        }
        Ok(spec) => Ok(spec),
        Err(error @ ConfigError::Unsupported { .. }) => bail!(Unsupported(format!("in {}, {error}", path.display()))),
        Err(error) => Err(SpecError::Config { path, error }.into()),
    }
}
