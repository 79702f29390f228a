//! Finds a draft model, and checks that it has the served model's vocabulary.

use anyhow::{Result, ensure};
use flowrig_checkpoint::Folder;
use flowrig_spec::ModelSpec;
use flowrig_text::Tokenizer;
use flowrig_weights::{Weights, read_spec};

use crate::model::ModelToLoad;
use crate::settings::{DraftSettings, Quantization};
use crate::{gguf, text};

/// This share of the two vocabularies may differ, since models of one family often give their spare ids other meanings.
const MAX_DIFFERING_SHARE: f64 = 0.01;

pub(crate) struct DraftFiles<'a> {
    settings: &'a DraftSettings,
    pub folder: Folder,
    pub spec: ModelSpec,
}

impl<'a> DraftFiles<'a> {
    pub fn read(settings: &'a DraftSettings, served: &ModelToLoad, tokenizer: &Tokenizer) -> Result<Self> {
        let mut folder = Folder::locate(&settings.model, settings.revision.as_deref())?;
        let spec = read_spec(&folder)?.up_to(served.max_len);
        gguf::derive_text_files(&mut folder)?;
        let own = text::read_tokenizer(&folder)?;
        let ids = tokenizer.id_count();
        let differing = (0..ids as u32).filter(|&id| own.bytes(id) != tokenizer.bytes(id)).count();
        ensure!(
            differing as f64 <= MAX_DIFFERING_SHARE * ids as f64,
            "the vocabulary of {:?} differs from the served model's in {differing} of {ids} tokens; use a draft model \
             with the same tokenizer",
            settings.model
        );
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
