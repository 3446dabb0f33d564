//! A program that uses all four crates by their 0.1.0 names: it writes a tiny Llama, and chats with it.

use std::path::Path;

use packwise_engine::{Client, Feed, Guesses, Job, Limits, Model, Options, Sampler, Sampling, Scheduler, Speculation};
use packwise_gguf::{Gguf, Metadata, Strings, TensorInfo, TensorType, Writer};
use packwise_text::{ChatTemplate, Conversation, Part, Reply, Tokenizer};

const HIDDEN: usize = 32;
const ANSWER_TOKENS: usize = 40;

fn write_model(path: &Path) {
    let letters = ('a'..='z').map(String::from);
    let tokens: Strings = ["<unk>", "<s>", "</s>"].map(String::from).into_iter().chain(letters).collect();
    let vocab_size = tokens.len();

    let mut metadata = Metadata::new();
    metadata.set("general.architecture", "llama");
    metadata.set("llama.block_count", 1_u32);
    metadata.set("llama.context_length", 128_u32);
    metadata.set("llama.embedding_length", HIDDEN as u32);
    metadata.set("llama.feed_forward_length", HIDDEN as u32);
    metadata.set("llama.attention.head_count", 1_u32);
    metadata.set("llama.attention.layer_norm_rms_epsilon", 1e-5_f32);
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    metadata.set("tokenizer.chat_template", "{% for message in messages %}{{ message.content }}{% endfor %}");

    let info = |name: &str, kind, dims: &[usize]| TensorInfo::new(format!("{name}.weight"), kind, dims).unwrap();
    let mut infos = Vec::new();
    for name in ["token_embd", "output"] {
        infos.push(info(name, TensorType::Q8_0, &[HIDDEN, vocab_size]));
    }
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
        infos.push(info(name, TensorType::F32, &[HIDDEN]));
    }
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"] {
        infos.push(info(&format!("blk.0.{name}"), TensorType::Q8_0, &[HIDDEN, HIDDEN]));
    }

    let mut writer = Writer::create(path, &metadata, &infos).unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    for info in &infos {
        let values: Vec<f32> = (0..info.values()).map(|_| random.f32() - 0.5).collect();
        let mut bytes = vec![0; info.byte_len()];
        packwise_kernels::quantize(info.kind(), &values, &mut bytes).unwrap();
        writer.write(&bytes).unwrap();
    }
    writer.finish().unwrap();
}

/// Greedy sampling among the letters.
fn sampler(prompt: &[u32]) -> Sampler {
    let mut sampling = Sampling::default();
    sampling.temperature = 0.0;
    sampling.bias = (0..3).map(|special| (special, -100.0)).collect();
    Sampler::new(sampling, prompt)
}

struct Collector {
    sampler: Sampler,
    answer: Vec<u32>,
}

impl Client for Collector {
    fn next_token(&mut self, logits: &[f32]) -> Option<u32> {
        let token = self.sampler.sample(logits)?;
        self.answer.push(token);
        Some(token)
    }

    fn has_ended(&mut self) -> bool {
        self.answer.len() == ANSWER_TOKENS
    }
}

#[test]
fn a_chat_gives_the_same_answer_by_hand_and_through_the_scheduler() {
    let folder = tempfile::tempdir().unwrap();
    write_model(&folder.path().join("tiny.gguf"));
    let file = Gguf::open(folder.path().join("tiny.gguf")).unwrap();

    let tokenizer = Tokenizer::from_metadata(file.metadata()).unwrap();
    let template = ChatTemplate::from_metadata(file.metadata(), &tokenizer).unwrap().unwrap();
    let request = serde_json::json!({"messages": [{"role": "user", "content": "hello"}]});
    let prompt = template.prompt(&tokenizer, &Conversation::from_request(&request).unwrap()).unwrap();
    assert!(prompt.ids.ends_with(&[10, 7, 14, 14, 17]), "{:?}", prompt.ids);

    let options = Options::default();
    let mut model = Model::load(&file, &options).unwrap();
    let (mut sequence, mut greedy) = (model.sequence(), sampler(&prompt.ids));
    let (mut input, mut answer) = (prompt.ids.clone(), Vec::new());
    for _ in 0..ANSWER_TOKENS {
        let logits = model.forward(&mut [Feed::last(&mut sequence, &input)]).unwrap();
        input = vec![greedy.sample(logits).unwrap()];
        answer.extend(&input);
    }

    let mut reply = Reply::chat(&template, &tokenizer, &prompt, &[], &[]);
    let mut parts: Vec<Part> = answer.iter().flat_map(|&id| reply.push(&tokenizer, id)).collect();
    parts.extend(reply.finish());
    let content = parts.into_iter().map(|part| match part {
        Part::Content(text) => text,
        other => panic!("{other:?}"),
    });
    assert_eq!(content.collect::<String>(), tokenizer.decode(&answer));
    assert_eq!(tokenizer.decode(&answer).len(), ANSWER_TOKENS);

    let scheduler = Scheduler::new(model, Limits::default());
    let mut scheduler = scheduler.speculating(&Speculation::Draft(file.clone()), &file, &options).unwrap();
    scheduler.submit(Job::new(prompt.ids.clone(), Collector { sampler: sampler(&prompt.ids), answer: Vec::new() }));
    let mut finished = Vec::new();
    while !scheduler.is_idle() {
        finished.extend(scheduler.step().unwrap());
    }
    let (job, outcome) = finished.pop().unwrap();
    outcome.unwrap();
    assert_eq!(job.client.answer, answer);
    let Guesses { checked, accepted, .. } = job.guesses();
    assert!(accepted > 0 && checked >= accepted, "{accepted} of {checked}");
}
