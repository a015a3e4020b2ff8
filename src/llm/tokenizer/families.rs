//! The families of byte-level models, by their names in `tokenizer.ggml.pre`.
//!
//! A GGUF file holds only the name. The patterns are those of the models' own tokenizers, less the
//! ending that [`Rule::Words`] stands for.

use Rule::{Isolate, Words};

/// Each rule cuts the pieces that the rule before it left. Text between matches is a piece too.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rule {
    Isolate(&'static str),
    /// The pattern, and then the usual alternatives for white space.
    Words(&'static str),
}

/// The usual pattern: an English contraction, a word with the sign before it, and then these.
macro_rules! words {
    ($word:literal, $rest:literal) => {
        Words(concat!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?", $word, "|", $rest))
    };
}

const GPT2: Rule = Words(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+");
const DIGIT: Rule = Isolate(r"\p{N}");
const NUMBER: Rule = Isolate(r"\p{N}+");
const THREE_DIGITS: Rule = Isolate(r"\p{N}{1,3}");
const LLAMA3: Rule = words!(r"\p{L}+", r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+");
const QWEN2: Rule = words!(r"\p{L}+", r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+");
const QWEN35: Rule = words!(r"[\p{L}\p{M}]+", r"\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+");
const SEED_CODER: Rule = words!(r"\p{L}+", r"\p{N}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+");
const K2_HORIZON: Rule =
    words!(r"[\p{L}\p{M}\u200C\u200D]+", r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+");
const EXAONE_MOE: Rule =
    words!(r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*", r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]");
const UFAKZEKA: Rule =
    Words(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+");
const BLOOM: Rule = Isolate(r" ?[^(\s|.,!?\u2026\u3002\uFF0C\u3001\u0964\u06D4\u060C)]+");

/// A word that ends where lower case turns to upper case. `$except` takes letters out of both.
macro_rules! cased_word {
    ($($except:literal)?) => {
        concat!(
            r"(?:[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", $($except,)? "]*",
            r"[\p{Ll}\p{Lm}\p{Lo}\p{M}", $($except,)? "]+",
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", $($except,)? "]+",
            r"[\p{Ll}\p{Lm}\p{Lo}\p{M}", $($except,)? "]*)",
        )
    };
}
const GPT4O: Rule = Words(concat!(
    cased_word!(),
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
));
const KIMI_K2: Rule = Words(concat!(
    r"\p{Han}+|",
    cased_word!(r"--\p{Han}"),
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
));
const TEKKEN: Rule = Words(concat!(cased_word!(), r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"));

const YOUTU: &[Rule] = &[
    Isolate(concat!(
        r"[\uAC00-\uD7A3\u3131-\u318E]+|[\u3105-\u312F]+|[\u4E00-\u9FA5\u3040-\u30FF]+",
        r"|[\uFF01\u2026\u201C\u201D\u2018\u2019\u2014\uFF1A\uFF1B\uFF0C\u3001-\u303F\uFE30-\uFE4F]+",
    )),
    Words(concat!(
        cased_word!(),
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
    )),
];

/// What llama.cpp does for a file that names no family.
const DEFAULT: &[Rule] = &[Isolate(r"[\p{P}$+<=>^~|]+"), GPT2, NUMBER, Isolate("[0-9]{3}")];
const FALCON: &[Rule] = &[Isolate(r"[\p{P}$+<=>^~|`]+"), GPT2, Isolate("[0-9]{3}")];
const CHAMELEON: &[Rule] = &[
    Isolate("<sentinel:[0-9]+>"),
    Isolate("IMGIMG[A-I]{1,4}Z"),
    Isolate(r"[\t\n]| {4}| {2}"),
    DIGIT,
    Isolate(r"[\p{P}[:punct:]]"),
    GPT2,
];

const LINE_BREAK: Rule = Isolate(r"[\r\n]");
const CJK: Rule = Isolate(r"[\u0800-\u9FA5\uAC00-\uD7FF]+");
const DEEPSEEK_CODER: &[Rule] =
    &[LINE_BREAK, Isolate(r"\s?\p{L}+"), Isolate(r"\s?\p{P}+"), CJK, DIGIT];
const DEEPSEEK_LLM: &[Rule] = &[
    LINE_BREAK,
    CASED_LETTERS,
    Isolate(r"\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+"),
    Isolate(r"\s+$"),
    CJK,
    NUMBER,
];
const CASED_LETTERS: Rule = Isolate(concat!(
    r"\s?[",
    r"A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA\u01BC-\u01BF\u01C4-\u0293",
    r"\u0295-\u02AF\u0370-\u0373\u0376\u0377\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C",
    r"\u038E-\u03A1\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F\u0531-\u0556\u10A0-\u10C5",
    r"\u13A0-\u13F5\u13F8-\u13FD\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77",
    r"\u1D79-\u1D9A\u1E00-\u1F15\u1F18-\u1F1D\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59",
    r"\u1F5B\u1F5D\u1F5F-\u1F7D\u1F80-\u1FB4\u1FB6-\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC",
    r"\u1FD0-\u1FD3\u1FD6-\u1FDB\u1FE0-\u1FEC\u1FF2-\u1FF4\u1FF6-\u1FFC\u2102\u2107",
    r"\u210A-\u2113\u2115\u2119-\u211D\u2124\u2126\u2128\u212A-\u212D\u212F-\u2134\u2139",
    r"\u213C-\u213F\u2145-\u2149\u214E\u2183\u2184\u2C00-\u2C7B\u2C7E-\u2CE4\u2CEB-\u2CEE",
    r"\u2CF2\u2CF3\uA640-\uA66D\uA680-\uA69B\uA722-\uA76F\uA771-\uA787\uA78B-\uA78E",
    r"\uAB70-\uABBF\uFB00-\uFB06\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A\u{10400}-\u{1044F}",
    r"\u{104B0}-\u{104D3}\u{104D8}-\u{104FB}\u{10C80}-\u{10CB2}\u{10CC0}-\u{10CF2}",
    r"\u{118A0}-\u{118DF}\u{1E900}-\u{1E943}",
    "]+",
));

const HAN_AND_KANA: Rule = Isolate(r"[\u4E00-\u9FA5\u3040-\u30FF]+");
/// Words, and then runs of punctuation with this ending.
macro_rules! deepseek_words {
    ($rest:literal) => {
        Words(concat!(
            r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+",
            $rest
        ))
    };
}
const DEEPSEEK_V3: &[Rule] = &[THREE_DIGITS, HAN_AND_KANA, deepseek_words!(r"[\r\n]*|\s*[\r\n]+")];
const SPARK: &[Rule] = &[THREE_DIGITS, HAN_AND_KANA, deepseek_words!(r"|[\r\n]"), DIGIT];

/// What a value of `tokenizer.ggml.pre` stands for.
#[derive(Clone, Copy)]
pub(super) struct Family {
    pub rules: &'static [Rule],
    /// The text is first brought into Unicode's composed form, NFC, unless the file says otherwise.
    pub composes: bool,
    /// A word that is a token is that token, whatever the merges would make of it.
    pub whole_words: bool,
    /// For files that do not say.
    pub adds_bos: bool,
}

impl Family {
    pub fn named(name: &str) -> Option<Self> {
        let plain = |rules| Self { rules, composes: false, whole_words: false, adds_bos: false };
        let composed = |rules| Self { composes: true, ..plain(rules) };
        let whole = |rules| Self { whole_words: true, ..plain(rules) };
        let is = |names: &str| names.split_whitespace().any(|known| known == name);
        let families = [
            ("default", plain(DEFAULT)),
            (
                "gpt-2 phi-2 a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es \
                 jina-v1-en jina-v2-code jina-v2-de jina-v2-es mellum roberta-bpe \
                 trillion",
                plain(&[GPT2]),
            ),
            ("modern-bert mpt olmo", composed(&[GPT2])),
            (
                "smollm starcoder refact codeshell command-r exaone mellum2 minerva-7b",
                plain(&[DIGIT, GPT2]),
            ),
            (
                "llama3 llama-v3 llama-bpe falcon3 falcon-h1 jina-v5-nano lfm2 midm-2.0 pixtral",
                Self { adds_bos: true, ..whole(&[LLAMA3]) },
            ),
            ("dbrx smaug-bpe chatglm-bpe", plain(&[LLAMA3])),
            ("glm4 glm5", whole(&[LLAMA3])),
            ("minicpm5", whole(&[THREE_DIGITS, LLAMA3])),
            ("qwen2 deepseek-r1-qwen", composed(&[QWEN2])),
            (
                "bailingmoe bailingmoe2 f2llmv2 grok-2 hunyuan kormo llada-moe megrez solar-open \
                 stablelm2",
                plain(&[QWEN2]),
            ),
            ("laguna", plain(&[Isolate(r"\n+"), QWEN2])),
            ("qwen35", composed(&[QWEN35])),
            ("gpt-4o llama4 granite-embed-multi-97m", whole(&[GPT4O])),
            ("kanana2 minimax-m2 talkie", plain(&[GPT4O])),
            ("tekken", Self { adds_bos: true, ..whole(&[TEKKEN]) }),
            ("deepseek-coder", plain(DEEPSEEK_CODER)),
            ("deepseek-llm", plain(DEEPSEEK_LLM)),
            ("deepseek-v3 hunyuan-dense hy_v4 joyai-llm", plain(DEEPSEEK_V3)),
            ("bloom gpt3-finnish poro-chat", plain(&[BLOOM])),
            ("viking", plain(&[BLOOM, DIGIT])),
            ("chameleon", Self { adds_bos: true, ..plain(CHAMELEON) }),
            ("exaone-moe", plain(&[EXAONE_MOE])),
            ("falcon", plain(FALCON)),
            ("k2-horizon", plain(&[K2_HORIZON])),
            ("kimi-k2", whole(&[KIMI_K2])),
            ("seed-coder", plain(&[SEED_CODER])),
            ("spark2_5", plain(SPARK)),
            ("ufakzeka", plain(&[UFAKZEKA])),
            ("youtu", whole(YOUTU)),
        ];
        families.into_iter().find_map(|(names, family)| is(names).then_some(family))
    }

    /// Whether GPT-2's one step is all there is, which alone can put a space before the text.
    pub fn can_add_space(&self) -> bool {
        self.rules == [GPT2]
    }
}
