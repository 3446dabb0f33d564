//! Answers a question with the library crates.
//!
//!     cargo run --release --example generate -- MODEL.gguf "Why is the sky blue?"

use anyhow::Context;
use packwise_engine::{Feed, Model, Options, Sampler, Sampling};
use packwise_gguf::Gguf;
use packwise_text::{ChatInput, ChatTemplate, Message, Role, Tokenizer};

const MAX_TOKENS: usize = 64;

fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (path, question) = arguments.next().zip(arguments.next()).context("give a GGUF file and a question")?;

    let file = Gguf::open(path)?;
    let mut model = Model::load(&file, &Options::default())?;
    let tokenizer = Tokenizer::from_gguf(&file)?;
    let template = ChatTemplate::from_metadata(file.metadata(), &tokenizer)?.context("this is not a chat model")?;

    let mut chat = ChatInput::default();
    chat.messages.push(Message::new(Role::User, question));
    let mut input_ids = template.apply(&tokenizer, &chat)?.ids;

    let mut greedy = Sampling::default();
    greedy.temperature = 0.0;
    greedy.bias = tokenizer.suppressed_ids().iter().map(|&id| (id, f32::NEG_INFINITY)).collect();
    let (mut sampler, mut sequence, mut answer) = (Sampler::new(greedy, &input_ids), model.sequence(), Vec::new());
    while answer.len() < MAX_TOKENS {
        let logits = model.forward(&mut [Feed::last(&mut sequence, &input_ids)])?;
        let token = sampler.sample(logits).context("the model's logits are not numbers")?;
        if tokenizer.end_ids().contains(&token) {
            break;
        }
        answer.push(token);
        input_ids = vec![token];
    }
    println!("{}", tokenizer.decode(&answer));
    Ok(())
}
