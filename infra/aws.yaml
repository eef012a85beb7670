# For Ray's cluster launcher. Replace everything in capitals, then, from a machine that reaches the private subnet:
#   ray get-auth-token --generate && ray up infra/aws.yaml && ray dashboard infra/aws.yaml
# No node has a public address. The instance profiles give access to the bucket, so there is no key to leak.
# Both must be allowed to pull the image. The head's starts the workers, so it also needs ec2:RunInstances,
# ec2:TerminateInstances, ec2:CreateTags and ec2:Describe*, and iam:PassRole for the workers' role.
cluster_name: satdet
max_workers: 16
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  cache_stopped_nodes: false

auth: {ssh_user: ubuntu}

docker:
  image: YOUR-REGISTRY/satdet:0.7.0
  container_name: satdet
  run_options:
    - --ulimit nofile=65536:65536
    - --env SATDET_HOME=s3://YOUR-BUCKET/satdet
    - --env MLFLOW_TRACKING_URI=http://YOUR-MLFLOW-HOST:5000

file_mounts: {~/.ray/auth_token: ~/.ray/auth_token}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      <<: &node
        ImageId: YOUR-AMI-WITH-DOCKER-AND-NVIDIA-DRIVER-580
        # The group should admit only its own members, and SSH from your network. Ray's default admits SSH from anywhere.
        NetworkInterfaces:
          - {DeviceIndex: 0, SubnetId: YOUR-PRIVATE-SUBNET, Groups: [YOUR-SECURITY-GROUP], AssociatePublicIpAddress: false}
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}]
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: YOUR-HEAD-PROFILE}
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 48, GPU: 4}
    node_config:
      <<: *node
      InstanceType: g5.12xlarge
      IamInstanceProfile: {Name: YOUR-WORKER-PROFILE}

initialization_commands:
  - aws ecr get-login-password --region us-east-1 | docker login --username AWS --password-stdin YOUR-REGISTRY
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
