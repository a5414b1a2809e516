//! A request that has not ended. Its record is worked out from the engine's progress whenever someone looks.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dalsegno_runtime::{ConversationId, Model, Phase, Progress, Prompt, Role, Usage, Watch};

use super::record::{CacheMiss, Failure, RequestRecord, RequestState};
use crate::call::Call;
use crate::generation_request::GenerationRequest;

pub struct Live {
    /// What is known without the engine.
    head: RequestRecord,
    arrived: Instant,
    choices_per_prompt: usize,
    /// Of the first prompt's messages.
    roles: Vec<Role>,
    started: Option<Attached>,
    /// The conversations that were deleted since it arrived.
    pub deleted: Vec<Arc<HashSet<ConversationId>>>,
    /// What its client was told at the end: the counts, or an error.
    pub outcome: Option<Result<Usage, Failure>>,
}

struct Attached {
    model: Arc<Model>,
    choices: Vec<Watch>,
    /// Since the request arrived.
    after: Duration,
}

impl Live {
    pub fn new(id: &str, call: &Call, ask: &GenerationRequest) -> Self {
        let choices = ask.prompts.len() * ask.choices;
        let head = RequestRecord { choices, conversation: call.conversation, ..RequestRecord::new(id, &call.log) };
        let roles = match ask.prompts.first() {
            Some((_, Prompt::Chat(chat))) => chat.messages.iter().map(|message| message.role).collect(),
            _ => Vec::new(),
        };
        Self {
            head,
            arrived: Instant::now(),
            choices_per_prompt: ask.choices,
            roles,
            started: None,
            deleted: Vec::new(),
            outcome: None,
        }
    }

    pub fn name(&mut self, model: &str) {
        self.head.model = Some(model.into());
    }

    pub fn attach(&mut self, model: Arc<Model>, choices: Vec<Watch>) {
        self.started = Some(Attached { model, choices, after: self.arrived.elapsed() });
    }

    /// Its record, but for the cache's explanation.
    pub fn counts(&self) -> RequestRecord {
        let mut record = RequestRecord { seconds: self.arrived.elapsed().as_secs_f64(), ..self.head.clone() };
        let Some(started) = &self.started else {
            return RequestRecord { waiting_streams: record.choices, wait_seconds: record.seconds, ..record };
        };
        let all: Vec<Progress> = started.choices.iter().map(Watch::progress).collect();
        for Progress { position, usage, reuse, .. } in all.iter().step_by(self.choices_per_prompt.max(1)) {
            record.prompt_tokens += usage.prompt_tokens;
            record.cached_tokens += usage.cached_tokens;
            record.prefilled_tokens +=
                if usage.generated_tokens > 0 { usage.prompt_tokens } else { usage.prompt_tokens.min(*position) };
            let by_tier = reuse.iter().flat_map(|reuse| reuse.by_tier);
            record.tiers.iter_mut().zip(by_tier).for_each(|(sum, tokens)| *sum += tokens);
        }
        let count = |phase| all.iter().filter(|progress| progress.phase == phase).count();
        let sum = |of: fn(&Progress) -> usize| all.iter().map(of).sum::<usize>();
        let longest = |of: fn(&Progress) -> Duration| all.iter().map(of).max().unwrap_or_default();
        record.running_streams = count(Phase::Running);
        record.waiting_streams = count(Phase::Queued) + count(Phase::Preempted);
        record.completion_tokens = sum(|it| it.usage.generated_tokens);
        record.drafted_tokens = sum(|it| it.usage.drafted_tokens);
        record.accepted_tokens = sum(|it| it.usage.accepted_tokens);
        record.completion_seconds = longest(|it| it.usage.generation_time).as_secs_f64();
        let queue_time = longest(|it| it.usage.queue_time);
        let has_left_queue = queue_time > Duration::ZERO;
        record.wait_seconds = if has_left_queue { (started.after + queue_time).as_secs_f64() } else { record.seconds };
        let with_tokens = all.iter().map(|it| it.usage).filter(|usage| usage.generated_tokens > 0);
        let first_token = with_tokens.map(|usage| started.after + usage.queue_time + usage.prompt_time).min();
        record.first_token_seconds = first_token.map(|time| time.as_secs_f64().min(record.seconds));
        record.prompt_seconds = match first_token {
            Some(_) => longest(|it| it.usage.prompt_time).as_secs_f64(),
            None => (record.seconds - record.wait_seconds).max(0.0),
        };
        record.state = match first_token {
            _ if !has_left_queue => RequestState::Queued,
            _ if record.running_streams == 0 && count(Phase::Preempted) > 0 => RequestState::Preempted,
            None => RequestState::Prefill,
            Some(_) => RequestState::Decode,
        };
        record
    }

    pub fn record(&self) -> RequestRecord {
        let explain = |started: &Attached| {
            Some(CacheMiss::new(&*started.choices.first()?.progress().reuse?, &self.roles, &started.model))
        };
        self.redacted(RequestRecord { cache: self.started.as_ref().and_then(explain), ..self.counts() })
    }

    fn redacted(&self, mut record: RequestRecord) -> RequestRecord {
        self.deleted.iter().for_each(|deleted| record.redact(deleted));
        record
    }

    /// Its last record. The engine may have run past a stop string, so the client's count of tokens stands.
    pub fn end(mut self) -> RequestRecord {
        let record = RequestRecord { running_streams: 0, waiting_streams: 0, ..self.record() };
        match self.outcome.take() {
            Some(Ok(usage)) => RequestRecord {
                state: RequestState::Completed,
                prefilled_tokens: usage.prompt_tokens,
                completion_tokens: usage.completion_tokens,
                completion_seconds: usage.completion_time.as_secs_f64(),
                drafted_tokens: usage.drafted_tokens,
                accepted_tokens: usage.accepted_tokens,
                ..record
            },
            Some(Err(failure)) => self.redacted(record.failed(failure)),
            None => RequestRecord { state: RequestState::Cancelled, ..record },
        }
    }
}
