"""The only owner of diffusers: loading, the denoising loss, sampling and the trainer.

`model_files`, `model_directory`, `latent_format`, `single_file` and `inventory` locate a model and
read its configs. They import neither torch, diffusers nor transformers.
"""
