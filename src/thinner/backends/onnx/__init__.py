"""What the back ends that serve ONNX files share: building, quantizing, checking and timing those files."""
