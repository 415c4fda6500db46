//! Dense peaks of one GPU, without sparsity, by the exact name that NVML gives.
//!
//! Names that contain each other (A10, A10G and A100; L4, L40 and L40S; B200
//! and GB200) differ up to threefold, so nothing is matched by substring.

/// Names, then TFLOP/s in 16 bits, in FP8 and in FP32, and whether it has bfloat16 and TF32.
type Peaks = (&'static [&'static str], f64, Option<f64>, f64, bool);

const PEAKS: [Peaks; 15] = [
    (&["V100 SXM2 16GB", "V100 SXM2 32GB"], 125.0, None, 15.7, false),
    (&["V100 PCIE 16GB", "V100 PCIE 32GB"], 112.0, None, 14.0, false),
    (&["V100S PCIE 32GB"], 130.0, None, 16.4, false),
    (&["T4"], 65.0, None, 8.1, false),
    (&["A10"], 125.0, None, 31.2, true),
    (
        &[
            "A100 SXM4 40GB",
            "A100 SXM4 80GB",
            "A100 SXM 80GB",
            "A100 PCIE 40GB",
            "A100 PCIE 80GB",
            "A100 80GB PCIE",
        ],
        312.0,
        None,
        19.5,
        true,
    ),
    (&["L4"], 121.0, Some(242.0), 30.3, true),
    (&["L40S"], 362.0, Some(733.0), 91.6, true),
    (&["H100 80GB HBM3", "H100 SXM5 80GB", "H100 SXM"], 989.0, Some(1979.0), 67.0, true),
    (&["H100 PCIE"], 756.0, Some(1513.0), 51.0, true),
    (&["H100 NVL"], 835.0, Some(1671.0), 60.0, true),
    (&["H200", "GH200 480GB", "GH200 120GB", "GH200 144G HBM3E"], 989.0, Some(1979.0), 67.0, true),
    (&["H200 NVL"], 835.0, Some(1671.0), 60.0, true),
    (&["B200"], 2250.0, Some(4500.0), 75.0, true),
    (&["GB200"], 2500.0, Some(5000.0), 80.0, true),
];

/// The peak, and the precision that it is for: by default the GPU's usual 16 bits.
pub fn peak_tflops<'a>(name: &str, precision: Option<&'a str>) -> Option<(f64, &'a str)> {
    let name = name.to_uppercase().replace('-', " ");
    let words = name.split_whitespace().filter(|word| !["NVIDIA", "TESLA"].contains(word));
    let name = Vec::from_iter(words).join(" ");
    let &(_, half, fp8, fp32, has_bf16) = PEAKS.iter().find(|(names, ..)| names.contains(&name.as_str()))?;
    match precision.unwrap_or(if has_bf16 { "bf16" } else { "fp16" }) {
        "fp8" => Some((fp8?, "fp8")),
        "fp16" => Some((half, "fp16")),
        "bf16" if has_bf16 => Some((half, "bf16")),
        "tf32" if has_bf16 => Some((half / 2.0, "tf32")),
        "fp32" => Some((fp32, "fp32")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_exact_models_have_a_peak() {
        assert_eq!(peak_tflops("NVIDIA H100 80GB HBM3", None), Some((989.0, "bf16")));
        assert_eq!(peak_tflops("NVIDIA H100 PCIe", Some("fp8")), Some((1513.0, "fp8")));
        assert_eq!(peak_tflops("Tesla V100-SXM2-16GB", None), Some((125.0, "fp16")));
        let of_an_a100 = ["fp8", "tf32", "fp32"].map(|name| peak_tflops("NVIDIA A100-SXM4-40GB", Some(name)));
        assert_eq!(of_an_a100, [None, Some((156.0, "tf32")), Some((19.5, "fp32"))]);
        for unknown in ["NVIDIA A10G", "NVIDIA L40", "NVIDIA H20", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"] {
            assert_eq!(peak_tflops(unknown, None), None, "{unknown}");
        }
    }
}
