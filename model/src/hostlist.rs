//! Lists of nodes as people and Slurm write them, such as `a,b` or `gpu-[01-04,7]`.

/// A longer range is left as it is written.
const MOST_NODES: usize = 100_000;

pub fn expand(list: &str) -> Vec<String> {
    let mut is_inside = false;
    let patterns = list.split(move |character| {
        is_inside = character == '[' || (is_inside && character != ']');
        !is_inside && [' ', ','].contains(&character)
    });
    patterns
        .filter(|pattern| !pattern.is_empty())
        .flat_map(|pattern| names(pattern).unwrap_or(vec![pattern.into()]))
        .collect()
}

fn names(pattern: &str) -> Option<Vec<String>> {
    let mut parts = pattern.split('[');
    let mut names = vec![parts.next()?.to_owned()];
    for part in parts {
        let ((ranges, after), mut endings) = (part.split_once(']')?, Vec::new());
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (numbers, width) = (first.parse::<u32>().ok()?..=last.parse().ok()?, first.len());
            let count = numbers.size_hint().0;
            (count > 0 && names.len() * (endings.len() + count) <= MOST_NODES).then_some(())?;
            endings.extend(numbers.map(|number| format!("{number:0width$}{after}")));
        }
        names = names
            .iter()
            .flat_map(|name| endings.iter().map(move |ending| format!("{name}{ending}")))
            .collect();
    }
    Some(names)
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranges_keep_their_zeros() {
        let cases = [
            ("a, b c", "a b c"),
            ("n[08-10,3],m", "n08 n09 n10 n3 m"),
            ("r[1-2]n[1-2]x", "r1n1x r1n2x r2n1x r2n2x"),
            ("n[1-4000000000] n[2-1] n[", "n[1-4000000000] n[2-1] n["),
        ];
        for (list, names) in cases {
            assert_eq!(super::expand(list).join(" "), names);
        }
    }
}
