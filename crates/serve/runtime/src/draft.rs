//! Finds a draft model, and checks that it has the served model's vocabulary.

use anyhow::{Result, bail};
use flowrig_checkpoint::{Folder, Hub};
use flowrig_spec::ModelSpec;
use flowrig_text::Tokenizer;
use flowrig_weights::{Weights, read_spec};

use crate::model::ModelToLoad;
use crate::other_tokenizer::too_many_differing;
use crate::settings::{DraftSettings, Quantization};
use crate::{gguf, text};

pub(crate) struct DraftFiles<'a> {
    settings: &'a DraftSettings,
    pub folder: Folder,
    pub spec: ModelSpec,
}

impl<'a> DraftFiles<'a> {
    pub fn read(settings: &'a DraftSettings, hub: &Hub, served: &ModelToLoad, tokenizer: &Tokenizer) -> Result<Self> {
        let mut folder = hub.locate(&settings.model, settings.revision.as_deref())?;
        let spec = read_spec(&folder)?.up_to(served.max_len);
        gguf::derive_text_files(&mut folder)?;
        let own = text::read_tokenizer(&folder)?;
        if let Some(differing) = too_many_differing(tokenizer, &own) {
            bail!(
                "the vocabulary of {:?} differs from the served model's in {differing} of {} tokens; use a draft model \
                 with the same tokenizer",
                settings.model,
                tokenizer.id_count()
            );
        }
        Ok(Self { settings, folder, spec })
    }

    pub fn model(&self, served: &ModelToLoad, weights: &'a Weights<'a>) -> ModelToLoad<'a> {
        let inherited = served.quantization.filter(|&asked| asked != Quantization::Stored);
        ModelToLoad {
            role: "draft model",
            name: &self.settings.model,
            weights,
            tower: None,
            quantization: self.settings.quantization.or(inherited),
            max_len: served.max_len.min(self.spec.max_positions),
            tokenizer_len: served.tokenizer_len,
        }
    }
}
