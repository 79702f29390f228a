//! Decides which operations hand their result straight to the product after them, as its operand in bf16. That saves a
//! kernel and a pass over the rows, and gives the same bits. So does a LayerNorm that runs within the next `encode`.

use flowrig_program::{Exchange, Normalise, Operation, Project, Rule, Scan, Section, Store};

use crate::model::Model;

/// Where the operand of a projection comes from.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Source {
    #[default]
    Input,
    /// The operation before has written it.
    Passed,
    /// The operation before is this LayerNorm, which has not run yet.
    LayerNorm(Normalise),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fusion {
    pub source: Source,
    /// Whether this operation writes the next one's operand, and not its own output. A LayerNorm leaves both to the
    /// next.
    pub passes_on: bool,
}

fn can_pass(model: &Model, first: &Operation, second: &Operation) -> bool {
    let &Operation::Project(Project { input, norm: None, linear, .. }) = second else { return false };
    let opens_network = |linear: usize| model.program.linears[linear].activation.is_inner();
    let output = match *first {
        Operation::Attend(attend) => attend.output,
        Operation::SelfAttend(attend) => attend.output,
        Operation::Scan(scan @ Scan { rule: Rule::Delta { .. }, .. }) if scan.value_head_size.is_multiple_of(4) => {
            scan.output
        }
        Operation::ProjectHeads(project) => project.output,
        Operation::Gate(gate) => gate.values,
        Operation::Project(Project { linear, output, store: Store::Overwrite, .. }) if opens_network(linear) => output,
        _ => return false,
    };
    // There is one passed operand, so a product that reads it cannot also write it.
    output == input && model.linears[linear].takes_plain_bf16() && !opens_network(linear)
}

/// Returns the first operation if it is a LayerNorm of just the rows that the second projects.
fn layer_norm_for(model: &Model, first: &Operation, second: &Operation) -> Option<Normalise> {
    let (&Operation::Normalise(norm), &Operation::Project(project)) = (first, second) else { return None };
    let linear = &model.linears[project.linear];
    let has_whole_rows = norm.input.first == 0 && norm.output.first == 0 && norm.len == linear.inputs;
    let is_next = norm.output.buffer == project.input && project.norm.is_none();
    (norm.is_centred && has_whole_rows && is_next && linear.takes_layer_norm()).then_some(norm)
}

/// Returns what each of some consecutive operations does.
pub(crate) fn of_run(model: &Model, operations: &[Operation]) -> Vec<Fusion> {
    let mut fusions = vec![Fusion::default(); operations.len()];
    for (index, pair) in operations.windows(2).enumerate() {
        let passed = can_pass(model, &pair[0], &pair[1]).then_some(Source::Passed);
        if let Some(source) = passed.or_else(|| layer_norm_for(model, &pair[0], &pair[1]).map(Source::LayerNorm)) {
            fusions[index].passes_on = true;
            fusions[index + 1].source = source;
        }
    }
    fusions
}

/// Returns every operation that a device runs, as it is run, with its section.
pub(crate) fn of_program(model: &Model) -> impl Iterator<Item = (&Operation, Fusion, Section)> {
    model.program.sections().flat_map(move |(operations, section)| {
        operations.iter().zip(of_run(model, operations)).flat_map(move |(operation, fusion)| {
            let own = match operation {
                Operation::Exchange(Exchange::SpreadExperts { operations, .. }) => &operations[..],
                _ => std::slice::from_ref(operation),
            };
            own.iter().map(move |operation| (operation, fusion, section))
        })
    })
}
