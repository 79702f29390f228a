//! Finds a draft model, and checks that it speaks the served model's tokens.

use anyhow::{Result, bail};
use flowrig_checkpoint::Folder;
use flowrig_model::{Weights, read_spec};
use flowrig_spec::ModelSpec;
use flowrig_text::Tokenizer;

use super::{Part, gguf, text};
use crate::cli::{DraftOptions, Quantization};

/// The sizes of one family often give the spare ids at the end of their vocabulary other meanings.
const MAX_UNLIKE_SHARE: f64 = 0.01;

pub struct DraftFiles<'a> {
    options: &'a DraftOptions,
    pub folder: Folder,
    pub spec: ModelSpec,
}

impl<'a> DraftFiles<'a> {
    pub fn read(options: &'a DraftOptions, served: &Part, tokenizer: &Tokenizer) -> Result<Self> {
        let mut folder = Folder::locate(&options.model, options.revision.as_deref())?;
        let spec = read_spec(&folder)?.up_to(served.max_len);
        gguf::derive_text_files(&mut folder)?;
        let (own, ids) = (text::read_tokenizer(&folder)?, tokenizer.id_count());
        let unlike = (0..ids as u32).filter(|&id| own.bytes(id) != tokenizer.bytes(id)).count();
        if unlike as f64 > MAX_UNLIKE_SHARE * ids as f64 {
            bail!(
                "the vocabulary of {:?} differs from the served model's in {unlike} of {ids} tokens; use a draft \
                 model with the same tokenizer",
                options.model
            );
        }
        Ok(Self { options, folder, spec })
    }

    pub fn part(&self, served: &Part, weights: &'a Weights<'a>) -> Part<'a> {
        let inherited = served.quantization.filter(|&asked| !matches!(asked, Quantization::Stored));
        Part {
            role: "draft model",
            name: &self.options.model,
            weights,
            quantization: self.options.quantization.or(inherited),
            max_len: served.max_len.min(self.spec.max_positions),
            tokenizer_len: served.tokenizer_len,
        }
    }
}
