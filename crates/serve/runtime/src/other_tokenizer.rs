//! `--tokenizer` replaces the model's tokenizer and chat template by those of another folder.

use anyhow::{Context, Result, bail, ensure};
use flowrig_checkpoint::Folder;
use flowrig_text::Tokenizer;

use crate::settings::ModelSettings;
use crate::text::read_tokenizer;

/// This share of two vocabularies may differ, since models of one family often give their spare ids other meanings.
const MAX_DIFFERING_SHARE: f64 = 0.01;

/// Finds the tokenizer that the settings name, unless that is the model's own. As in vLLM, its name and its revision
/// are by default the model's.
pub(crate) fn locate(settings: &ModelSettings) -> Result<Option<Folder>> {
    let name = settings.tokenizer.as_ref().unwrap_or(&settings.model);
    let revision = settings.tokenizer_revision.as_deref().or(settings.revision.as_deref());
    if *name == settings.model && revision == settings.revision.as_deref() {
        return Ok(None);
    }
    settings.hub.locate_tokenizer(name, revision).map(Some).context("--tokenizer")
}

/// Refuses a replacement whose ids do not mean what the model has learnt.
pub(crate) fn check_fit(folder: &mut Folder, vocab_size: usize) -> Result<()> {
    let Some(other) = folder.other_tokenizer.take() else { return Ok(()) };
    // A missing or damaged tokenizer is a good reason to give another.
    let own = read_tokenizer(folder).ok();
    folder.other_tokenizer = Some(other);
    let given = read_tokenizer(folder).context("--tokenizer")?;
    let ids = given.id_count();
    // Some models' own tokenizers have a few ids more than the model has.
    let most = own.as_ref().map_or(0, Tokenizer::id_count).max(vocab_size);
    ensure!(
        (vocab_size / 2..=most).contains(&ids),
        "--tokenizer has {ids} tokens, but the model's `vocab_size` is {vocab_size}; use a tokenizer of this model"
    );
    if let Some(own) = &own
        && let Some(differing) = too_many_differing(own, &given)
    {
        bail!(
            "--tokenizer differs from the model's own in {differing} of {} tokens; use a tokenizer of this model",
            own.id_count()
        );
    }
    Ok(())
}

/// Returns how many of the ids of `tokenizer` mean something else in `other`, if that makes it another vocabulary.
pub(crate) fn too_many_differing(tokenizer: &Tokenizer, other: &Tokenizer) -> Option<usize> {
    let ids = tokenizer.id_count();
    let differing = (0..ids as u32).filter(|&id| other.bytes(id) != tokenizer.bytes(id)).count();
    (differing as f64 > MAX_DIFFERING_SHARE * ids as f64).then_some(differing)
}
