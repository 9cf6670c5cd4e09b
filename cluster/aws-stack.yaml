# A CloudFormation stack with what aws.yaml needs, in the region's default VPC. docs/clusters.md has the command.
Parameters:
  Bucket: {Type: String, Description: The name of the bucket that holds the data and the runs}
  SshFrom:
    Type: String
    Description: The addresses that may use SSH, such as 203.0.113.7/32
    AllowedPattern: '[0-9.]+/([89]|[12][0-9]|3[0-2])'
    ConstraintDescription: must be your own addresses, with a prefix from /8 to /32

Outputs:
  SecurityGroup: {Value: {Fn::GetAtt: [Group, GroupId]}}

Resources:
  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupName: distlm
      GroupDescription: The nodes of a distlm cluster
      SecurityGroupIngress: [{IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}]
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Fn::GetAtt: [Group, GroupId]}
      SourceSecurityGroupId: {Fn::GetAtt: [Group, GroupId]}
      IpProtocol: "-1"

  BucketPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket]
            Resource: {Fn::Sub: "arn:aws:s3:::${Bucket}"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: "arn:aws:s3:::${Bucket}/*"}

  NodeRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: BucketPolicy}]
  NodeProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: distlm-node, Roles: [{Ref: NodeRole}]}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: BucketPolicy}]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:DescribeInstances, ec2:DescribeInstanceTypes, ec2:RunInstances]
                Resource: "*"
              - Effect: Allow
                Action: [ec2:CreateTags]
                Resource: "*"
                Condition: {StringEquals: {ec2:CreateAction: RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
                Condition: {StringEquals: {aws:ResourceTag/ray-cluster-name: distlm}}
              - Effect: Allow
                Action: [iam:PassRole]
                Resource: {Fn::GetAtt: [NodeRole, Arn]}
              - Effect: Allow  # The images are looked up by name.
                Action: [ssm:GetParameters]
                Resource: "arn:aws:ssm:*::parameter/aws/service/*"
              - Effect: Allow  # An account's first spot instance needs this.
                Action: [iam:CreateServiceLinkedRole]
                Resource: "*"
                Condition: {StringEquals: {iam:AWSServiceName: spot.amazonaws.com}}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: distlm-head, Roles: [{Ref: HeadRole}]}
