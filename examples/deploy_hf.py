"""A NeMo Export-Deploy script for a Hugging Face model. Only its two imports are tideloop's.

python examples/deploy_hf.py --hf_model_id_path HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

from deploy import DeployPyTriton  # was: from nemo_deploy import DeployPyTriton
from triton_models import HuggingFaceLLMDeploy  # was: from nemo_deploy.llm.hf_deployable import ...


def main() -> None:
    parser = argparse.ArgumentParser(description="Deploy a Hugging Face model to Triton.")
    parser.add_argument("-hp", "--hf_model_id_path", required=True)
    parser.add_argument("--hf_peft_model_id_path")
    parser.add_argument("-tmn", "--triton_model_name", default="llm")
    parser.add_argument("-trp", "--triton_port", type=int, default=8000)
    parser.add_argument("--grpc_port", type=int, default=8001)
    args = parser.parse_args()

    model = HuggingFaceLLMDeploy(
        hf_model_id_path=args.hf_model_id_path,
        hf_peft_model_id_path=args.hf_peft_model_id_path,
        task="text-generation",
        torch_dtype="auto",
        device_map="auto",
    )
    server = DeployPyTriton(
        model=model,
        triton_model_name=args.triton_model_name,
        max_batch_size=8,
        http_port=args.triton_port,
        grpc_port=args.grpc_port,
        address="127.0.0.1",
    )
    server.deploy()
    server.serve()


if __name__ == "__main__":
    main()
