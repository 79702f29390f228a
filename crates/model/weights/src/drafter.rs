//! Finds a drafter's parameters, in its target's checkpoint or in one of its own, and adds them to the target's.

use std::collections::HashSet;
use std::sync::Arc;

use flowrig_checkpoint::{Dtype, Error, Tensor, Tensors};
use flowrig_program::{Name, Program};
use flowrig_quant::FloatFormat;
use flowrig_spec::{DrafterSpec, ModelSpec, Role};

use crate::linear::Storage;
use crate::lookup::Lookup;
use crate::weights::{Found, Weights};

/// The authors of EAGLE-3 keep a head's only layer under this name.
const SINGLE_LAYER: &str = "midlayer.";
/// These tensors of an EAGLE-3 head serve its training, or the drafting of several tokens at once.
const NEEDLESS: [&str; 2] = ["t2d", "mask_hidden"];

/// What was found of a drafter, beside its parameters.
#[derive(Clone)]
pub(crate) struct FoundDrafter {
    pub stack: ModelSpec,
    /// The target's token for each of its logits. This is empty if it has a logit for every token.
    pub token_ids: Vec<f32>,
}

/// Returns the module of one of a drafter's own two tables.
pub(crate) fn table_module(drafter: &DrafterSpec, role: Role) -> &'static str {
    let names = drafter.stack.names;
    if role == Role::Output { names.roots[0].output } else { names.of(role)[0] }
}

/// Returns a program that declares all of a drafter's own parameters.
pub(crate) fn parameters(target: &ModelSpec, drafter: &DrafterSpec) -> Program {
    Program::lower_with_drafter(target, &target.whole(), drafter, &drafter.stack.whole()).drafter_parameters()
}

impl<'a> Weights<'a> {
    /// Adds a drafter whose parameters are among `tensors`. `of_target` are the tensors that these weights were found
    /// in. Any [`Self::cut`] comes first, and must be for a layout that the drafter's layers can be cut for.
    pub fn with_drafter(
        self,
        drafter: &'a DrafterSpec,
        tensors: &'a Tensors,
        of_target: &Tensors,
    ) -> Result<Self, Error> {
        let target = &self.found.spec;
        let mut lookup = Lookup { spec: &drafter.stack, tensors, used: HashSet::new() };
        let drafter = lookup.as_stored(drafter, target, embeddings_of(target, of_target))?;
        let mut own = lookup.drafter(&drafter, target)?;
        // A head in f32 would be slow, and on some devices would change the format of the target too.
        let layers = own.linears.values_mut().flatten().filter_map(Arc::get_mut);
        let wide = layers.filter(|layer| layer.float_format() == Some(FloatFormat::F32));
        wide.for_each(|layer| layer.default_format = Some(self.format()));
        let mut found = Found { drafter: own.drafter, ..Found::clone(&self.found) };
        found.linears.extend(own.linears);
        found.tensors.extend(own.tensors);

        let shard = self.shard.cloned().unwrap_or_else(|| target.whole());
        let of_drafter = drafter.stack.shard(shard.layout, shard.rank(), None);
        let of_drafter =
            of_drafter.map_err(|error| Error::new(tensors.path().display(), error, "or use no drafter"))?;
        let program = Program::lower_with_drafter(target, &shard, &drafter, &of_drafter);
        Ok(Self { shard: self.shard, ..Self::bind(self.spec, Arc::new(found), program) })
    }
}

/// Returns the target's embedding table, if that is stored in floats.
fn embeddings_of<'a>(spec: &'a ModelSpec, tensors: &'a Tensors) -> Option<Tensor<'a>> {
    let root = Lookup { spec, tensors, used: HashSet::new() }.root();
    let name = format!("{}{}.weight", root.decoder, spec.names.of(Role::Embeddings)[0]);
    tensors.get(&name, &[spec.vocab_size, spec.hidden_size]).ok().filter(Tensor::is_plain)
}

impl<'a> Lookup<'a> {
    /// Returns the drafter with the names and the tables that its checkpoint has.
    fn as_stored(
        &mut self,
        drafter: &DrafterSpec,
        target: &ModelSpec,
        target_embeddings: Option<Tensor>,
    ) -> Result<DrafterSpec, Error> {
        let mut drafter = drafter.clone();
        if drafter.is_mtp() {
            let module = format!("{}{}", drafter.root, drafter.stack.names.of(Role::DraftInput)[0]);
            let problem = format!("it has no MTP head, whose tensors would include `{module}.weight`");
            let remedy =
                "name a checkpoint that has the head as the `model` of --speculative-config, or drop that flag";
            let missing = || Error::new(self.tensors.path().display(), problem, remedy);
            return self.has_module(&module).then_some(drafter).ok_or_else(missing);
        }
        if self.tensors.names().any(|name| name.starts_with(SINGLE_LAYER)) {
            drafter.layer_prefixes[0] = SINGLE_LAYER.into();
        }
        let [embeddings, output] = [Role::Embeddings, Role::Output].map(|role| table_module(&drafter, role));
        let is_as_wide = drafter.stack.hidden_size == target.hidden_size;
        // Many heads repeat their target's embeddings, which would take more memory than all the rest of them.
        let own = self.tensors.get(&format!("{embeddings}.weight"), &[target.vocab_size, target.hidden_size]).ok();
        let is_copy = own.zip(target_embeddings).map_or(Ok(false), |(own, other)| own.equals(&other))?;
        drafter.has_own_embeddings = !is_as_wide || self.has_module(embeddings) && !is_copy;
        drafter.has_own_output = !is_as_wide || self.has_module(output) || drafter.draft_vocab_size < target.vocab_size;
        self.pass_over_module(embeddings);
        Ok(drafter)
    }

    fn drafter(mut self, drafter: &DrafterSpec, target: &ModelSpec) -> Result<Found<'a>, Error> {
        let mut program = parameters(target, drafter);
        let is_mapped = program.vectors.pop_if(|vector| vector.name.role == Role::DraftTokens).is_some();
        let mut tables = Vec::new();
        for linear in program.linears.iter().filter(|linear| linear.name.is_table()) {
            let module = table_module(drafter, linear.name.role);
            let mut matrix = self.matrix(module, linear.whole_outputs(), linear.whole_inputs)?;
            matrix.give_up_order();
            tables.push(Storage::Stacked(vec![matrix]));
        }
        let prefix = |name: Name| drafter.prefix(name.layer, name.role);
        let found = self.parameters_under(&drafter.stack.names.roots[0], prefix, &program, tables)?;
        let token_ids = if is_mapped { self.token_ids(drafter)? } else { Vec::new() };
        if !drafter.is_mtp() {
            self.refuse_unused(drafter)?;
        }
        Ok(Found { drafter: Some(FoundDrafter { stack: drafter.stack.clone(), token_ids }), ..found })
    }

    /// Reads the table that has, for each of the drafter's logits, how far the target's token lies beyond its index.
    fn token_ids(&mut self, drafter: &DrafterSpec) -> Result<Vec<f32>, Error> {
        let name = self.spec.names.of(Role::DraftTokens)[0];
        let dtype = self.tensors.dtype(name).filter(|&dtype| dtype == Dtype::I32).unwrap_or(Dtype::I64);
        let bytes = self.raw(name.into(), dtype, &[drafter.draft_vocab_size])?.to_vec();
        let bytes = bytes.map_err(|error| Error::damaged(self.tensors.path(), error))?;
        let offsets: Vec<i64> = match dtype {
            Dtype::I32 => bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word).into()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word)).collect(),
        };
        let vocabulary = 0..self.spec.vocab_size as i64;
        let token = |(index, offset): (i64, i64)| {
            let id = index.checked_add(offset).filter(|id| vocabulary.contains(id));
            let problem = || format!("`{name}` maps the draft token {index} outside the served model's vocabulary");
            let remedy = "use a head that was trained for this model";
            id.map(|id| id as f32).ok_or_else(|| Error::new(self.tensors.path().display(), problem(), remedy))
        };
        (0..).zip(offsets).map(token).collect()
    }

    /// A head that computed without one of its tensors would only draft badly, and nothing else would show why.
    fn refuse_unused(&self, drafter: &DrafterSpec) -> Result<(), Error> {
        let names = drafter.stack.names;
        // The config may turn off these parts, and then they stay in the checkpoint.
        let optional = [Role::DraftTokens, Role::DraftInput, Role::JointTapNorm].map(|role| names.of(role)[0]);
        let is_needless = |name: &str| {
            self.is_foreign(name) || NEEDLESS.contains(&name) || optional.contains(&name.trim_end_matches(".weight"))
        };
        let unused = self.tensors.names().filter(|name| !self.used.contains(*name) && !is_needless(name));
        unused.min().map_or(Ok(()), |name| {
            let problem = format!("its config has no use for the tensor {name:.80?}");
            Err(Error::new(self.tensors.path().display(), problem, "use an EAGLE-3 head with its own config.json"))
        })
    }
}
