//! Decides which operations hand their result straight to the product after them, as its operand in bf16. That saves a
//! kernel and a pass over the rows, and gives the same bits.

use flowrig_program::{Exchange, Operation, Project, Rule, Scan, Section, Store};

use crate::model::Model;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fusion {
    /// Whether the operation before has written this one's operand.
    pub is_passed: bool,
    /// Whether this operation writes the next one's operand, and not its own output.
    pub passes_on: bool,
}

fn can_pass(model: &Model, first: &Operation, second: &Operation) -> bool {
    let &Operation::Project(Project { input, norm: None, linear, .. }) = second else { return false };
    let opens_network = |linear: usize| model.program.linears[linear].activation.is_inner();
    let output = match *first {
        Operation::Attend(attend) => attend.output,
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

/// Returns what each of some consecutive operations does.
pub(crate) fn of_run(model: &Model, operations: &[Operation]) -> Vec<Fusion> {
    let mut fusions = vec![Fusion::default(); operations.len()];
    for (index, pair) in operations.windows(2).enumerate() {
        let passes = can_pass(model, &pair[0], &pair[1]);
        fusions[index].passes_on = passes;
        fusions[index + 1].is_passed = passes;
    }
    fusions
}

/// Returns every operation that a device runs, as it is run, with its section.
pub(crate) fn of_program(model: &Model) -> impl Iterator<Item = (&Operation, Fusion, Section)> {
    let sections = [(&model.program.forward, Section::Forward), (&model.program.head, Section::Head)];
    sections.into_iter().flat_map(move |(operations, section)| {
        operations.iter().zip(of_run(model, operations)).flat_map(move |(operation, fusion)| {
            let own = match operation {
                Operation::Exchange(Exchange::SpreadExperts { operations, .. }) => &operations[..],
                _ => std::slice::from_ref(operation),
            };
            own.iter().map(move |operation| (operation, fusion, section))
        })
    })
}
