//! What is refused, and the edges of what is served.

use dalsegno_plan::Limits;

use super::fake::{Fake, PAGE_BYTES, VOCABULARY, expected, untimed};
use super::{ROOMY, options, request};
use crate::{Engine, Event, Options, Request, RequestError, SubmitError, Token};

const CONTEXT: usize = 50;
const UNKNOWN: Token = VOCABULARY as Token;

fn engine() -> Engine {
    Engine::start(Box::new(Fake::new(ROOMY)), Options { context: CONTEXT, ..options() })
}

#[test]
fn a_bad_request_is_refused_by_the_name_of_its_field() {
    type Spoil = fn(&mut Request);
    let cases: [(&str, Spoil); 18] = [
        ("prompt", |request| request.prompt.clear()),
        ("prompt", |request| request.prompt.push(UNKNOWN)),
        ("prompt", |request| request.prompt.resize(CONTEXT + 1, 0)),
        ("stop_token_ids", |request| request.stop_tokens.push(Token::MAX)),
        ("logit_bias", |request| request.logit_bias.push((UNKNOWN, 1.0))),
        ("logit_bias", |request| request.logit_bias.push((0, f32::NAN))),
        ("logit_bias", |request| request.logit_bias.push((0, f32::INFINITY))),
        ("temperature", |request| request.filters.temperature = -0.1),
        ("temperature", |request| request.filters.temperature = f32::NAN),
        ("temperature", |request| request.filters.temperature = f32::MAX),
        ("top_p", |request| request.filters.top_p = 1.1),
        ("min_p", |request| request.filters.min_p = f32::NAN),
        ("repetition_penalty", |request| request.penalties.repetition = 0.0),
        ("repetition_penalty", |request| request.penalties.repetition = f32::INFINITY),
        ("presence_penalty", |request| request.penalties.presence = 2.5),
        ("frequency_penalty", |request| request.penalties.frequency = f32::NEG_INFINITY),
        ("top_logprobs", |request| request.logprobs = Some(21)),
        ("top_logprobs", |request| request.prompt_logprobs = Some(usize::MAX)),
    ];
    let engine = engine();
    for (field, spoil) in cases {
        let mut request = request(1, 5, 5);
        spoil(&mut request);
        let Err(SubmitError::Request(error)) = engine.submit(request) else { panic!("a bad `{field}` was taken") };
        assert_eq!(error.field(), field);
        assert!(error.to_string().contains(field), "{error}");
    }
}

#[test]
fn a_prompt_that_the_pages_can_never_hold_is_refused_at_once() {
    let engine = Engine::start(Box::new(Fake::new(Limits { bytes: 2 * PAGE_BYTES, ..ROOMY })), options());
    let error = RequestError::PromptTooLong { tokens: 65, context: 64 };
    assert_eq!(engine.submit(request(1, 65, 1)).unwrap_err(), SubmitError::Request(error));
}

#[test]
fn a_limit_past_the_context_is_clamped() {
    let engine = engine();
    for (prompt, generated) in [(40, 10), (CONTEXT - 1, 1), (CONTEXT, 0)] {
        let mut reply = engine.submit(request(1, prompt, usize::MAX)).unwrap();
        assert_eq!(untimed(&mut reply), Ok(expected(&request(1, prompt, generated), CONTEXT)));
        assert_eq!(reply.usage().generated_tokens, generated);
    }
}

#[test]
fn a_prompt_of_any_length_can_be_scored_without_generating() {
    let engine = engine();
    for prompt in [1, 2, 33, CONTEXT] {
        let request = Request { prompt_logprobs: Some(20), ..request(1, prompt, 0) };
        let events = untimed(engine.submit(request.clone()).unwrap()).unwrap();
        assert!(
            matches!(&events[..], [Event::PromptLogprobs(scores), Event::End { .. }] if scores.len() == prompt - 1)
        );
        assert_eq!(events, expected(&request, CONTEXT));
    }
}

#[test]
fn banned_tokens_stay_banned_at_the_highest_temperature() {
    let mut request = request(1, 1, 40);
    request.filters.temperature = 1000.0;
    request.penalties.repetition = f32::MIN_POSITIVE;
    request.logit_bias = (1..UNKNOWN).map(|token| (token, f32::NEG_INFINITY)).collect();
    let events = untimed(engine().submit(request).unwrap()).unwrap();
    assert_eq!(events.iter().filter(|event| matches!(event, Event::Token { token: 0, .. })).count(), 40);
}
