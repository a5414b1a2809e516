//! The bits are those of the scalar statement, however the work is arranged.

use dalsegno_plan::sampling::{Choice, Filters, Pick, pick};
use dalsegno_plan::scalar::{PIECE, forward};
use dalsegno_plan::{Backend, Encoding, Float, Levels, MatrixId, Op, Scheme, Token, Write};

use crate::models::{F32, Heads, Q4, Seed, TABLE, encodings, float_rows, matrix, product, transformer};
use crate::{assert_same_bits, hold, load, logits};

#[test]
fn every_encoding_looks_up_and_multiplies_like_the_statement() {
    let mut seed = Seed(1);
    for encoding in encodings() {
        let (rows, blocks) = (1 + seed.below(70), 1 + seed.below(2));
        let columns = match encoding {
            Encoding::Float(_) => 131 * blocks,
            Encoding::Quantized(scheme) => scheme.block().max(32) * blocks,
        };
        let tied = matrix(seed.rows(rows, columns, encoding), rows, columns, encoding);
        let mut plan = product(tied.clone(), tied);
        // Both precisions: the last look-up only keeps this product out of the trunk's tail.
        let (input, output) = (plan.hidden, plan.add_buffer(plan[plan.hidden].clone()));
        let weights = vec![seed.matrix(&mut plan, columns, columns, encoding)];
        plan.trunk.push(Op::Linear { input, weights, bias: None, output, write: Write::Store });
        plan.trunk.push(Op::Norm { input: output, norm: seed.norm(columns), output: input, write: Write::Store });
        plan.trunk.push(Op::Embed { table: MatrixId(0), scale: 1.0, output });
        let tokens = seed.tokens(7, &plan);
        let expected = forward(&plan, &tokens).unwrap();
        for (threads, portable, chunk) in [(1, false, 1), (2, false, 7), (1, true, 7)] {
            let case = format!("{encoding:?}, {rows} x {columns}, portable {portable}, chunk {chunk}");
            assert_same_bits(&logits(&mut load(&plan, threads, portable), &tokens, chunk), &expected, &case);
        }
    }
}

#[test]
fn the_largest_codes_and_activations_overflow_no_integer_sum() {
    let (rows, columns) = (2, 32);
    let inputs = float_rows(&[[127.0; 32], [-127.0; 32]].concat(), Float::F32);
    for (bits, levels) in [2, 3, 4, 5, 6, 8].map(|bits| (bits, Levels::Offset(0))).into_iter().chain([(4, TABLE)]) {
        let (encoding, highest) = (Encoding::Quantized(Scheme { bits, levels, ..Q4 }), u8::MAX >> (8 - bits));
        let mut weights = Seed(0).rows(rows, columns, encoding);
        (weights.data, weights.scales) = ([[0; 32], [highest; 32]].concat(), vec![1.0; rows]);
        let plan = product(matrix(inputs.clone(), rows, columns, F32), matrix(weights, rows, columns, encoding));
        let expected = [127, -127].map(|input| [0, highest].map(|code| (32 * input * levels.of(code)) as f32));
        assert_eq!(logits(&mut load(&plan, 1, false), &[0, 1], 2), expected, "{encoding:?}");
    }
}

#[test]
fn prefill_and_decode_give_the_statement_across_pieces_on_any_thread_count() {
    let shapes = [(2, 2, 64, None), (6, 2, 40, None), (4, 1, 8, Some(PIECE + 9)), (1, 1, 256, Some(5))];
    for (index, (queries, keys, size, window)) in shapes.into_iter().enumerate() {
        let (mut seed, heads) = (Seed(index as u64), Heads { queries, keys, size, window });
        let plan = transformer(&mut seed, heads);
        let tokens = seed.tokens(2 * PIECE + 41, &plan);
        let expected = forward(&plan, &tokens).unwrap();
        for (threads, portable, chunk) in [(1, false, 128), (2, false, 1), (5, false, 7), (3, false, 50), (2, true, 97)]
        {
            let case = format!("{heads:?}, {threads} threads, portable {portable}, chunk {chunk}");
            assert_same_bits(&logits(&mut load(&plan, threads, portable), &tokens, chunk), &expected, &case);
        }
    }
}

#[test]
fn streams_that_share_batches_give_what_each_gives_alone() {
    let mut seed = Seed(7);
    let plan = transformer(&mut seed, Heads { queries: 4, keys: 2, size: 16, window: None });
    let mut backend = load(&plan, 3, false);
    let streams = [1, 33, 150, PIECE + 60].map(|length| seed.tokens(length, &plan));
    let expected = streams.each_ref().map(|tokens| forward(&plan, tokens).unwrap());
    let held = streams.each_ref().map(|tokens| hold(&mut backend, tokens.len()));
    let mut done = [0; 4];
    while done.iter().zip(&streams).any(|(&done, tokens)| done < tokens.len()) {
        let (mut windows, mut wanted) = (Vec::new(), Vec::new());
        for (stream, start) in done.iter_mut().enumerate().filter(|(stream, start)| **start < streams[*stream].len()) {
            let end = streams[stream].len().min(*start + 1 + seed.below(20));
            let (tokens, outputs) = (&streams[stream][*start..end], seed.below(end - *start + 1));
            windows.push(held[stream].window(*start, tokens, outputs));
            wanted.extend_from_slice(&expected[stream][end - outputs..end]);
            *start = end;
        }
        backend.forward(&windows).unwrap();
        let ours: Vec<_> = (0..wanted.len()).map(|output| backend.logits(output).unwrap()).collect();
        assert_same_bits(&ours, &wanted, &format!("up to {done:?}"));
    }
}

#[test]
fn each_row_is_sampled_by_its_own_pick() {
    let mut seed = Seed(9);
    let plan = transformer(&mut seed, Heads { queries: 2, keys: 1, size: 8, window: None });
    let tokens: Vec<Token> = seed.tokens(20, &plan);
    let filters = Filters { temperature: 0.9, top_k: 30, top_p: 0.9, min_p: 0.01 };
    let picks: Vec<_> = (0..20)
        .map(|key| Pick { choice: Choice::Draw { adjustments: &[], mask: None, filters, key }, logprobs: Some(3) })
        .collect();
    let expected: Vec<_> =
        forward(&plan, &tokens).unwrap().iter_mut().zip(&picks).map(|(logits, asked)| pick(logits, asked)).collect();

    let mut backend = load(&plan, 3, false);
    let held = hold(&mut backend, tokens.len());
    backend.forward(&[held.window(0, &tokens, tokens.len())]).unwrap();
    assert_eq!(backend.sample(&picks).unwrap(), expected);
}
