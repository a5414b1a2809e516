//! [`Op::Grouped`](dalsegno_plan::Op::Grouped): each group's columns are gathered and multiplied like any other rows.

use dalsegno_plan::Precision;
use dalsegno_plan::{MatrixId, Write};

use crate::experts::Tools;
use crate::linear::Activations;
use crate::simd::Simd;

pub fn run<S: Simd>(
    tools: Tools<'_, S>,
    matrices: &[MatrixId],
    rows: usize,
    input: &[f32],
    precision: Precision,
    output: &mut [f32],
) {
    let (Tools { simd, pool, weights }, groups) = (tools, matrices.len());
    let (outputs, columns) = (weights.matrix(matrices[0]).rows, weights.matrix(matrices[0]).columns);
    let width = input.len() / rows / groups;
    let part = |row: usize, group: usize| input[(row * groups + group) * width..][..width].split_at(columns);

    let mut products = vec![0.0; groups * rows * outputs];
    pool.nested(&mut products, rows * outputs, |pool, group, products| {
        let gathered = (0..rows).map(|row| part(row, group).0).collect::<Vec<_>>().concat();
        let mut activations = Activations::default();
        let matmul = activations.prepare(simd, pool, weights, &matrices[group..=group], &gathered, precision);
        matmul.stack(pool, None, Write::Store, products);
    });
    pool.rows(output, output.len() / rows, |row, output| {
        for (group, output) in output.chunks_exact_mut(output.len() / groups).enumerate() {
            output[..outputs].copy_from_slice(&products[(group * rows + row) * outputs..][..outputs]);
            output[outputs..].copy_from_slice(part(row, group).1);
        }
    });
}
