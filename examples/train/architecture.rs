//! The text that describes a network's layers, such as `conv32k3,bn,relu,max2,256`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MOST_LAYERS: usize = 64;
const WORDS: [(&str, Layer); 4] = [
    ("bn", Layer::BatchNorm { scale: true }),
    ("norm", Layer::BatchNorm { scale: false }),
    ("relu", Layer::Relu),
    ("prelu", Layer::PRelu),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub kernel: usize,
    pub stride: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Layer {
    LogSumExp { width: usize },
    LogSumExpConv { channels: usize, window: Window },
    Linear { width: usize },
    Conv { channels: usize, window: Window },
    Conv1d { channels: usize, window: Window },
    BatchNorm { scale: bool },
    Relu,
    PRelu,
    MaxPool(Window),
    AvgPool(Window),
    Dropout(f64),
    Residual(Architecture),
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Architecture(Vec<Layer>);

impl Architecture {
    pub fn dense(widths: &[usize]) -> Self {
        Self(widths.iter().map(|&width| Layer::LogSumExp { width }).collect())
    }

    pub fn layers(&self) -> &[Layer] {
        &self.0
    }

    pub fn is_all_logsumexp(&self) -> bool {
        self.0.iter().all(|l| matches!(l, Layer::LogSumExp { .. } | Layer::LogSumExpConv { .. }))
    }
}

fn number(text: &str) -> Option<usize> {
    text.parse::<u16>().ok().filter(|&n| n > 0).map(usize::from)
}

/// `4s2`, or `4` with the stride that `default` gives for that kernel.
fn window(text: &str, default: fn(usize) -> usize) -> Option<Window> {
    Some(match text.split_once('s') {
        Some((kernel, stride)) => Window { kernel: number(kernel)?, stride: number(stride)? },
        None => number(text).map(|kernel| Window { kernel, stride: default(kernel) })?,
    })
}

fn convolution(text: &str, joint: char) -> Option<(usize, Window)> {
    let (channels, rest) = text.split_once(joint)?;
    Some((number(channels)?, window(rest, |_| 1)?))
}

fn parse_layer(text: &str) -> Option<Layer> {
    if let Some((_, layer)) = WORDS.iter().find(|(word, _)| *word == text) {
        Some(layer.clone())
    } else if let Some(rest) = text.strip_prefix("conv1d_") {
        convolution(rest, 'k').map(|(channels, window)| Layer::Conv1d { channels, window })
    } else if let Some(rest) = text.strip_prefix("conv") {
        convolution(rest, 'k').map(|(channels, window)| Layer::Conv { channels, window })
    } else if let Some(rest) = text.strip_prefix("linear") {
        number(rest).map(|width| Layer::Linear { width })
    } else if let Some(rest) = text.strip_prefix("max") {
        window(rest, |kernel| kernel).map(Layer::MaxPool)
    } else if let Some(rest) = text.strip_prefix("avg") {
        window(rest, |kernel| kernel).map(Layer::AvgPool)
    } else if let Some(rest) = text.strip_prefix("drop") {
        rest.parse().ok().filter(|share| (0.0..1.0).contains(share)).map(Layer::Dropout)
    } else if text.contains('c') {
        convolution(text, 'c').map(|(channels, window)| Layer::LogSumExpConv { channels, window })
    } else {
        number(text).map(|width| Layer::LogSumExp { width })
    }
}

impl FromStr for Architecture {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = text.matches([',', '(']).count() + 1;
        if count > MOST_LAYERS {
            return Err(format!("there are {count} layers, expected at most {MOST_LAYERS}"));
        }
        let mut depth = 0;
        let outside_brackets = |character| {
            depth += i32::from(character == '(') - i32::from(character == ')');
            character == ',' && depth == 0
        };
        let layers = text.split(outside_brackets).map(str::trim).map(|layer| {
            if let Some(body) = layer.strip_prefix("res(").and_then(|rest| rest.strip_suffix(')')) {
                return body.parse().map(Layer::Residual);
            }
            parse_layer(layer).ok_or(format!(
                "a layer is {layer:?}, expected one like 256, 16c4s2, linear256, conv16k4s2, \
                 conv1d_16k4s2, bn, norm, relu, prelu, max2, avg3s2, drop0.1 or \
                 res(conv16k3,relu), with sizes from 1 to 65535"
            ))
        });
        let layers = layers.collect::<Result<Vec<_>, _>>()?;
        let is_dense = |l: &&Layer| matches!(l, Layer::LogSumExp { .. } | Layer::Linear { .. });
        let is_convolution =
            |l: &Layer| matches!(l, Layer::LogSumExpConv { .. } | Layer::Conv { .. });
        if layers.iter().skip_while(|layer| !is_dense(layer)).any(is_convolution) {
            return Err("a convolution follows a dense layer, expected convolutions first".into());
        }
        Ok(Self(layers))
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}s{}", self.kernel, self.stride)
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LogSumExp { width } => write!(f, "{width}"),
            Self::LogSumExpConv { channels, window } => write!(f, "{channels}c{window}"),
            Self::Linear { width } => write!(f, "linear{width}"),
            Self::Conv { channels, window } => write!(f, "conv{channels}k{window}"),
            Self::Conv1d { channels, window } => write!(f, "conv1d_{channels}k{window}"),
            Self::MaxPool(window) => write!(f, "max{window}"),
            Self::AvgPool(window) => write!(f, "avg{window}"),
            Self::Dropout(share) => write!(f, "drop{share}"),
            Self::Residual(body) => write!(f, "res({body})"),
            Self::BatchNorm { .. } | Self::Relu | Self::PRelu => {
                f.write_str(WORDS.iter().find(|(_, layer)| layer == self).ok_or(fmt::Error)?.0)
            }
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Layer::to_string).collect::<Vec<_>>().join(","))
    }
}

impl TryFrom<String> for Architecture {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Architecture> for String {
    fn from(architecture: Architecture) -> Self {
        architecture.to_string()
    }
}
