//! What the name of a job's metric says of it.

/// The data that is not trained on.
const SPLITS: [&str; 6] = ["dev", "eval", "test", "val", "valid", "validation"];

fn words(name: &str) -> Vec<String> {
    // `valLoss` is two words too.
    let name = name.replace("Loss", "_loss");
    let words = name.split(|character: char| !character.is_ascii_alphabetic());
    words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// Most names are told by this, without being taken apart.
fn mentions_loss(name: &str) -> bool {
    name.as_bytes().windows(4).any(|part| part.eq_ignore_ascii_case(b"loss"))
}

/// Such as `loss`, `train/loss` or `lm_loss`, and not `val_loss` or `loss_scale`.
pub fn is_training_loss(name: &str) -> bool {
    const OTHERS: [&str; 9] = ["best", "coef", "fn", "function", "name", "scale", "std", "type", "weight"];
    mentions_loss(name) && {
        let words = words(name);
        words.iter().any(|word| word == "loss" || word == "trainloss")
            && !words.iter().any(|word| OTHERS.contains(&word.as_str()) || SPLITS.contains(&word.as_str()))
    }
}

/// Such as `val_loss` or `eval/loss`, and not `best_val_loss`.
pub fn is_validation_loss(name: &str) -> bool {
    mentions_loss(name) && !is_training_loss(name) && {
        let mut words = words(name);
        words.retain(|word| !SPLITS.contains(&word.as_str()));
        is_training_loss(&words.join("_"))
    }
}

/// The norm of all gradients, and not of one layer's.
pub fn is_gradient_norm(name: &str) -> bool {
    let name = name.strip_prefix("train").map_or(name, |rest| rest.trim_start_matches(['/', '.', '_']));
    matches!(name, "grad_norm" | "gradient_norm" | "global_grad_norm" | "gnorm")
}

/// Whether a metric may join `kept` others. The last places are for those that show NaN training.
pub fn has_room_for(name: &str, kept: usize) -> bool {
    const RESERVED: usize = 32;
    kept < crate::limits::METRICS - RESERVED
        || ["loss", "train_loss", "train/loss"].contains(&name)
        || is_gradient_norm(name)
        || (kept < crate::limits::METRICS && is_training_loss(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_training_loss_is_told_from_its_relatives() {
        for name in ["loss", "Loss", "train/loss", "lm_loss", "Loss/train", "trainLoss", "metrics.loss"] {
            assert!(is_training_loss(name), "{name}");
        }
        for name in ["val_loss", "eval/loss", "loss_scale", "glossary", "aux_loss_weight", "accuracy"] {
            assert!(!is_training_loss(name), "{name}");
            assert_eq!(is_validation_loss(name), name.contains("val"), "{name}");
        }
    }
}
