//! Holds a model to what `scripts/make_fixtures.py` recorded from transformers.

use nextok::internal::runtime::Runtime;
use nextok::internal::score::{WindowOptions, Windows};
use nextok::internal::text::TemplateInput;
use nextok::{Message, Model, Request, Settings};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Answers {
    pub cases: Vec<Case>,
    pub text: String,
    pub perplexities: Vec<Perplexity>,
    #[serde(default)]
    pub chats: Vec<Chat>,
}

#[derive(Deserialize)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tokens: Vec<u32>,
}

#[derive(Deserialize)]
pub struct Case {
    pub prompt: String,
    pub tokens: Vec<u32>,
    pub searches: Vec<Search>,
}

#[derive(Deserialize)]
pub struct Search {
    pub settings: Settings,
    pub choices: Vec<Choice>,
}

#[derive(Deserialize)]
pub struct Choice {
    pub token_ids: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub score: Option<f64>,
}

#[derive(Deserialize)]
pub struct Perplexity {
    pub stride: usize,
    pub tokens: usize,
    pub perplexity: f64,
}

pub fn recorded<T: serde::de::DeserializeOwned>(name: &str) -> T {
    let path = format!("{}/tests/fixtures/answers/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

impl Answers {
    pub fn check_searches(&self, model: &Model, tolerance: f64) {
        for Case { prompt, tokens, searches } in &self.cases {
            if !prompt.is_empty() {
                assert_eq!(&model.tokenize(prompt).unwrap(), tokens);
            }
            for Search { settings, choices } in searches {
                let got = model.generate(Request::new(prompt).settings(settings.clone())).unwrap().choices;
                assert_eq!(got.len(), choices.len());
                for (got, expected) in got.iter().zip(choices) {
                    assert_eq!(got.token_ids, expected.token_ids, "{prompt:?} with {settings:?}");
                    let logprobs = got.logprobs.iter().flatten().zip(&expected.logprobs);
                    let errors = logprobs.map(|(got, expected)| f64::from(got.logprob - expected));
                    let mut errors = errors.chain(expected.score.map(|score| score - got.score.unwrap()));
                    assert_eq!(errors.find(|error| error.is_nan() || error.abs() > tolerance), None, "{prompt:?}");
                }
            }
        }
    }

    pub fn check_chats(&self, runtime: &Runtime) {
        assert!(!self.chats.is_empty());
        for Chat { messages, tokens } in &self.chats {
            let (got, vocabulary) = (
                runtime.encode_chat(TemplateInput { messages: messages.clone(), ..TemplateInput::default() }).unwrap(),
                &runtime.language.vocabulary,
            );
            assert_eq!((vocabulary.text(&got), &got), (vocabulary.text(tokens), tokens));
        }
    }

    pub fn check_perplexities(&self, model: &Model) {
        for expected in &self.perplexities {
            let options = WindowOptions { stride: Some(expected.stride), ..Default::default() };
            let windows = Windows::new(model, &self.text, options);
            let got = windows.unwrap().score(model, None, &mut |_| ()).unwrap();
            assert_eq!(got.tokens, expected.tokens);
            assert!((got.perplexity / expected.perplexity - 1.0).abs() < 1e-4, "{got:?}, not {}", expected.perplexity);
        }
    }
}
